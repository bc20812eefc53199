"""The base of the models that continue a video."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import take_along
from mtf_lib.core.scan import scan
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.video import VideoExamples
from mtf_lib.data.features import Feature
from mtf_lib.data.video.clips import ACTIONS, FRAMES, REWARDS
from mtf_lib.layers.evaluation_noise import random_by_image
from mtf_lib.layers.frame_quality import psnr, ssim
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.models.bases.image_model import ImageModel
from mtf_lib.system.settings import CountOrZero, Whole

MAX_FRAMES = 1024
_FrameCount = Annotated[int, Whole(most=MAX_FRAMES)]
_REWARD_UNITS = 128


@dataclass(frozen=True)
class Moment:
    """What a model knows when it predicts a frame. Frames are [batch, rows, columns, _colors].

    Attributes:
        frames: The last `window` frames, from 0 to 1, the newest last. Some may be predictions.
        target: The true next frame if it `is_known`, and otherwise zeros.
        is_known: A scalar: 1 in training and while the next frame is a given one, and else 0.
        is_given: The same, for whether the newest of `frames` is one of the given ones.
        sees_future: Whether every frame is known, as in training.
        action: One-hot, [batch, _actions], or None.
    """

    frames: list[mtf.Tensor]
    target: mtf.Tensor
    is_known: mtf.Tensor
    is_given: mtf.Tensor
    sees_future: bool
    action: mtf.Tensor | None
    random: RandomStream

    @staticmethod
    def modulated(x: mtf.Tensor, name: str, by: mtf.Tensor | None) -> mtf.Tensor:
        """`x * sigmoid(W a) + W' a` for a vector a of each clip, such as the action or a latent."""
        if by is None:
            return x
        by = mtf.cast(by, x.dtype)
        gate, shift = (
            linear(by, f"{name}/{part}", [by.shape[-1]], [x.shape[-1]], use_bias=True)
            for part in ("gate", "shift")
        )
        return x * mtf.sigmoid(gate) + shift


class Forecast(NamedTuple):
    """What a model makes of a moment.

    Attributes:
        frame: Its prediction, from 0 to 1.
        state: For the next moment: tensors, in the structure of `begin`'s.
        features: [batch, ...], from which the reward is predicted.
        penalty: Each clip's further loss in training, such as a latent's divergence.
        logits: For the model's own `frame_error`, if it predicts a distribution of each value.
    """

    frame: mtf.Tensor
    state: Any
    features: mtf.Tensor
    penalty: mtf.Tensor | None = None
    logits: mtf.Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class VideoModel(ImageModel):
    """The base of a model that predicts `output_frames` from `input_frames`. Write `next_frame`.

    Attributes:
        input_frames: How many are given.
        output_frames: How many are predicted.
        num_actions: If above 0, it reads the action that is taken at each frame.
        reward_classes: If above 0, it also predicts the class of each action's reward.
        sampling_steps: Over these, training feeds it ever more of its own predictions.
    """

    input_frames: _FrameCount = 4
    output_frames: _FrameCount = 1
    num_actions: Annotated[int, Whole(0, 2**16)] = 0
    reward_classes: Annotated[int, Whole(0, 2**16)] = 0
    sampling_steps: CountOrZero = 10_000

    @property
    def reads_labels(self) -> bool:
        return False

    @property
    def window(self) -> int:
        """How many frames `next_frame` reads at once. It is 1 for a model with a memory."""
        return 1

    @property
    def example_format(self) -> Any:
        """An example has `frames`, and for each of those any `actions` and `rewards`."""
        frames = ("_frames", self.input_frames + self.output_frames)
        (image,) = super().example_format.arrays
        counts = {ACTIONS: self.num_actions, REWARDS: self.reward_classes}
        others = (Feature(name, (frames,), allowed=range(n)) for name, n in counts.items() if n)
        return VideoExamples(
            (Feature(FRAMES, (frames, *image.dims)), *others), given=self.input_frames
        )

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, mtf.Tensor | None]:
        """The state before the `first` frame, and any further loss of each clip in training.

        In training, `seen` has all of a clip's frames, stacked as channels.
        """
        return (), None

    @abstractmethod
    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """Predicts one frame. Python calls it once, however many there are."""

    def _reward_logits(self, features: mtf.Tensor) -> mtf.Tensor:
        batch, *dims = features.shape
        inputs = mtf.Dimension("_inputs", mtf.Shape(dims).size)
        units = mtf.Dimension("_units", _REWARD_UNITS)
        x = mtf.reshape(mtf.to_float(features), [batch, inputs])
        x = mtf.relu(linear(x, "reward/hidden", [inputs], [units], use_bias=True))
        classes = mtf.Dimension("_rewards", self.reward_classes)
        return linear(x, "reward/logits", [units], [classes], use_bias=True, gives_logits=True)

    def _from(self, x: mtf.Tensor, first: int, count: int) -> mtf.Tensor:
        return mtf.slice(x, first, count, "_frames")

    def rollout(
        self, batch: Any, random: RandomStream, sees_future: bool, training: bool = False
    ) -> dict[str, mtf.Tensor]:
        """The predicted `frames`, and for each its `error` and any `reward_logits`; and `penalty`.

        Unless it `sees_future`, no true frame after the given ones reaches the model.
        """
        true = mtf.to_float(batch[FRAMES]) / 255
        time = ops.indices(true.mesh, true.shape[1])
        is_known = mtf.less(time, true.shape[1].size if sees_future else self.input_frames)
        known = ops.select(is_known, true, 0)
        steps = self.input_frames + self.output_frames - self.window
        inputs = {"time": time, "target": known, "is_known": mtf.to_float(is_known)}
        inputs = {name: self._from(x, self.window, steps) for name, x in inputs.items()}
        if self.num_actions:
            inputs["action"] = self._from(batch[ACTIONS], self.window - 1, steps)
        scored = self._from(true, self.window, steps)

        def step(carried: tuple, given: tuple) -> tuple[tuple, dict[str, mtf.Tensor]]:
            frames, state = carried
            truth, x = given
            actions = mtf.Dimension("_actions", self.num_actions)
            moment = Moment(
                list(frames),
                x["target"],
                x["is_known"],
                mtf.to_float(mtf.less_equal(x["time"], self.input_frames)),
                sees_future,
                mtf.one_hot(x["action"], actions) if self.num_actions else None,
                random,
            )
            forecast = self.next_frame(moment, state)
            frame = mtf.transpose(mtf.to_float(forecast.frame), truth.shape)
            rows = frame.shape.dims[:1]
            outputs = {"frames": frame, "error": self.frame_error(forecast, truth)}
            outputs["penalty"] = forecast.penalty or mtf.zeros(frame.mesh, rows)
            if self.reward_classes:
                outputs["reward_logits"] = self._reward_logits(forecast.features)
            keeps_truth = mtf.less(x["time"], self.input_frames)
            if training and sees_future:
                share = ramp(frame.mesh, self.sampling_steps)
                is_forced = mtf.greater_equal(random.uniform("sampling", rows), share)
                keeps_truth = mtf.logical_or(is_forced, keeps_truth)
            newest = ops.select(keeps_truth, x["target"], frame)
            return ((*frames[1:], newest), forecast.state), outputs

        each = mtf.unstack(known, true.shape[1])
        with scope("predictor"):
            seen = join(each, "_stacked") if sees_future else None
            state, penalty = self.begin(each[0], seen, random)
            _, outputs = scan(
                step, (tuple(each[: self.window]), state), (scored, inputs), "_frames"
            )
        penalties = mtf.reduce_mean(outputs.pop("penalty"), output_shape=true.shape.dims[:1])
        first = steps - self.output_frames
        outputs = {name: self._from(x, first, self.output_frames) for name, x in outputs.items()}
        return outputs | {"penalty": penalties + penalty if penalty else penalties}

    def frame_error(self, forecast: Forecast, truth: mtf.Tensor) -> mtf.Tensor:
        """Each clip's loss for a true frame. By default it is the mean squared error."""
        squares = mtf.square(mtf.to_float(forecast.frame) - truth)
        return mtf.reduce_mean(squares, output_shape=truth.shape.dims[:1])

    def true_frames(self, batch: Any) -> mtf.Tensor:
        """Those that are to be predicted, from 0 to 1."""
        return mtf.to_float(self._from(batch[FRAMES], self.input_frames, self.output_frames)) / 255

    def figures(self, batch: Any, outputs: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
        """The loss of a rollout's frames and rewards, and what training minimizes."""
        rows = outputs["penalty"].shape
        figures = {"loss": mtf.reduce_mean(outputs["error"], output_shape=rows)}
        figures["objective"] = figures["loss"] + outputs["penalty"]
        if self.reward_classes:
            rewards = self._from(batch[REWARDS], self.input_frames - 1, self.output_frames)
            logits = outputs["reward_logits"]
            nats = cross_entropy(logits, rewards, self.reward_classes).objective
            figures["reward_loss"] = mtf.reduce_mean(nats, output_shape=rows)
            figures["objective"] += figures["reward_loss"]
            figures["reward_accuracy"] = mtf.equal(ops.argmax(logits, self.reward_classes), rewards)
        return figures

    def _own_noise(self, batch: Any) -> RandomStream:
        """Random numbers that each clip's given frames seed, so that an evaluation repeats."""
        return random_by_image(self._from(batch[FRAMES], 0, self.input_frames))

    def loss(self, batch: Any, training: bool) -> Mapping[str, mtf.Tensor]:
        """Evaluation feeds the model only its own predictions, and adds PSNR and SSIM by frame."""
        if training:
            random = batch[FRAMES].graph.random
            return self.figures(batch, self.rollout(batch, random, sees_future=True, training=True))
        outputs = self.rollout(batch, self._own_noise(batch), sees_future=False)
        figures = self.figures(batch, outputs)
        del figures["objective"]
        truth = self.true_frames(batch)
        frames = mtf.minimum(mtf.maximum(outputs["frames"], 0.0), 1.0)
        last = mtf.constant(truth.mesh, self.input_frames - 1, dtype=batch[FRAMES].dtype)
        last_given = mtf.to_float(take_along(batch[FRAMES], "_frames", last)) / 255
        figures["squared_error"] = mtf.square(frames - truth)
        figures["psnr_of_copying"] = psnr(truth, last_given)
        for name, measure in ("psnr", psnr), ("ssim", ssim):
            figures[name] = measure(truth, frames)
            by_frame = mtf.unstack(figures[name], truth.shape[1]) if self.output_frames > 1 else []
            figures |= {f"{name}_{number}": x for number, x in enumerate(by_frame, 1)}
        return figures

    def continued(self, batch: Any, random: RandomStream) -> dict[str, mtf.Tensor]:
        """The next `frames`, from 0 to 255, and the likeliest class of any `rewards`."""
        outputs = self.rollout(batch, random, sees_future=False)
        levels = mtf.minimum(mtf.maximum(outputs["frames"], 0.0), 1.0) * 255
        results = {FRAMES: mtf.to_int32(levels + 0.5)}
        if self.reward_classes:
            results[REWARDS] = ops.argmax(outputs["reward_logits"], self.reward_classes)
        return results

    def predict(self, batch: Any) -> Mapping[str, mtf.Tensor]:
        """What `continued` gives, with noise that each clip's given frames seed."""
        return self.continued(batch, self._own_noise(batch))
