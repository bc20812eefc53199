"""A generative adversarial network (Goodfellow et al., 2014), in its usual or its sliced form."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.random import RandomStream
from mtf_lib.core.sorting import sort
from mtf_lib.core.variables import scope
from mtf_lib.interfaces.loss import Loss, Mean
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.images import batch_norm, conv2d, grid_dims
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.image_generator import ImageGenerator
from mtf_lib.optim.base import Optimizer
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, Whole

_EPSILON = 1e-12
# Above any projection of one unit vector on another.
_LAST = 2.0
_LEAK = 0.2


def _unit_length(x: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    return x * mtf.rsqrt(mtf.reduce_sum(mtf.square(x), reduced_dim=dim) + _EPSILON)


@dataclass(frozen=True)
class _SlicedDistance(Objective):
    """The critic raises the distance of real and generated features, and the generator lowers it.

    It is the mean squared difference of their projections, each sorted over the whole batch.
    """

    compares_rows = True

    def losses(self, model: "GAN", batch: Any, random: Any, frozen: Any) -> Loss:
        """One optimizer does both, since the generated images reverse their gradient."""
        real, fake = model.real_and_fake(batch, random)
        fake = mtf.stop_gradient(fake) * 2 - fake
        features = model.critic(real, fake, training=random is not None)
        rows, units = features[0].shape
        axes = [units, mtf.Dimension("directions", model.directions)]
        directions = _unit_length(mtf.random_normal(real.mesh, axes), units)
        is_real = mtf.to_float(batch.mask)

        def in_order(x: mtf.Tensor) -> mtf.Tensor:
            projections = mtf.einsum([_unit_length(x, units), directions], reduced_dims=[units])
            # The rows that only fill a batch come last on both sides.
            return sort(projections * is_real + (1 - is_real) * _LAST, rows)

        differences = mtf.square(in_order(features[0]) - in_order(features[1]))
        is_counted = mtf.less(
            indices(real.mesh, differences.shape[-1]), mtf.reduce_sum(mtf.to_int32(batch.mask))
        )
        distance = Mean.of(differences, is_counted)
        return Loss(distance, minimized=-distance.value)


@dataclass(frozen=True)
class _Logistic(Objective):
    """The critic learns which images are real, and the generator to have its own taken for so."""

    def losses(self, model: "GAN", batch: Any, random: Any, frozen: Any) -> dict[str, Loss]:
        """A loss for each of the two, both from the same weights."""

        real, fake = (
            linear(x, "critic/logit", [x.shape[-1]], [], use_bias=True)
            for x in model.critic(*model.real_and_fake(batch, random), training=random is not None)
        )
        generator = Mean.of(mtf.softplus(-fake), batch.mask)
        critic = Mean.of(mtf.softplus(-real) + mtf.softplus(fake), batch.mask)
        return {
            "generator": Loss(generator, variables="generator/*"),
            "critic": Loss(critic, variables="critic/*", optimizer=model.critic_optimizer),
        }


@dataclass(frozen=True, kw_only=True)
class GAN(ImageGenerator):
    """The generator has two dense layers, and then doubles the image. The critic mirrors it.

    Attributes:
        noise_size: The random numbers from which an image is drawn.
        d_model: The units of a dense layer.
        channels: At the smallest size. Each of the `halvings` above that has half as many. With
            no halvings, both networks have one more dense layer instead.
        directions: If set, it is a sliced GAN (Deshpande et al., 2018) with that many projections.
        critic_optimizer: Otherwise the critic's, if it is not `Update.optimizer`.
    """

    uses_batch_statistics = True

    noise_size: Count = 128
    d_model: Count = 1024
    channels: Count = 128
    halvings: Annotated[int, Whole(least=0)] = 2
    directions: Annotated[int, Whole(least=0)] = 0
    critic_optimizer: Optimizer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.halvings, "halvings")
        if self.directions and self.critic_optimizer:
            raise UserError("A sliced GAN has one optimizer, so set GAN.critic_optimizer = None.")

    def _activated(self, x: mtf.Tensor, name: str, training: bool) -> mtf.Tensor:
        return mtf.leaky_relu(batch_norm(x, f"{name}_norm", training), _LEAK)

    def _dense(self, x: mtf.Tensor, name: str, outputs: list[mtf.Dimension]) -> mtf.Tensor:
        batch, *dims = x.shape
        inputs = mtf.Dimension("_inputs", mtf.Shape(dims).size)
        return linear(mtf.reshape(x, [batch, inputs]), name, [inputs], outputs, use_bias=True)

    def _generator(self, noise: mtf.Tensor, training: bool) -> mtf.Tensor:
        """From [batch, _noise] to images from -1 to 1."""
        colors = mtf.Dimension("_colors", self.colors)
        widths = [
            mtf.Dimension("channels", max(self.channels >> n, 1)) for n in range(self.halvings)
        ]
        first, *later = [*widths, colors]
        grid = grid_dims(noise.mesh, *(side >> self.halvings for side in self.size))
        units = mtf.Dimension("channels", self.d_model)
        with scope("generator"):
            x = self._dense(mtf.cast(noise, self.dtype), "hidden", [units])
            x = self._activated(x, "hidden", training)
            if not self.halvings:
                x = self._activated(self._dense(x, "second", [units]), "second", training)
            x = self._dense(x, "grid", [*grid, first])
            for number, width in enumerate(later):
                x = self._activated(x, f"doubling_{number}", training)
                x = conv2d(x, f"doubling_{number}", width, 4, stride=2, transposed=True)
        return mtf.tanh(x)

    def _critic(self, x: mtf.Tensor, training: bool) -> mtf.Tensor:
        """From images from -1 to 1, to [batch, _features]."""
        units = mtf.Dimension("channels", self.d_model)
        with scope("critic"):
            for number in range(self.halvings):
                name = f"halving_{number}"
                x = conv2d(x, name, max(self.channels >> (self.halvings - 1 - number), 1), 4, 2)
                # With no norm after its first layer, it can tell a batch's brightness.
                x = self._activated(x, name, training) if number else mtf.leaky_relu(x, _LEAK)
            if not self.halvings:
                x = mtf.leaky_relu(self._dense(x, "input", [units]), _LEAK)
            x = self._activated(self._dense(x, "hidden", [units]), "hidden", training)
        return mtf.rename_dimension(mtf.to_float(x), "channels", "_features")

    def critic(self, real: mtf.Tensor, fake: mtf.Tensor, training: bool) -> list[mtf.Tensor]:
        """The features of two batches of images. Training normalizes each by itself."""
        of_fake = self._critic(fake, training)
        # The last pass moves the averages, so evaluation sees both as it would see real images.
        return [self._critic(real, training), of_fake]

    def _noise(self, random: RandomStream, batch: mtf.Dimension) -> mtf.Tensor:
        return random.normal("noise", [batch, mtf.Dimension("_noise", self.noise_size)])

    def real_and_fake(self, batch: Any, random: Any) -> tuple[mtf.Tensor, mtf.Tensor]:
        """A batch's images, and as many generated ones, both from -1 to 1."""
        image = batch["image"]
        training = random is not None
        noise = self._noise(self.noise_for(image, training), image.shape[0])
        return self.centred(image), self._generator(noise, training)

    def default_objective(self) -> Objective:
        """The sliced distance if it has `directions`, and else the usual game."""
        return _SlicedDistance() if self.directions else _Logistic()

    def draw(self, batch: Any, random: RandomStream, temperature: float) -> mtf.Tensor:
        """The images of noise whose deviation is the temperature."""
        noise = self._noise(random, *batch["number"].shape) * temperature
        return (mtf.to_float(self._generator(noise, training=False)) + 1) * (255 / 2)
