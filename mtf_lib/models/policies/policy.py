"""A policy of convolutions and dense layers, for pictures or for vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import Constant, scope, weight
from mtf_lib.data.environments.settings import OBSERVATION, Environment
from mtf_lib.data.examples.episodes import EpisodeExamples
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.images import conv2d
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.array_model import Model
from mtf_lib.objectives.reinforcement.ppo import PPO
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf, OneOf, Settings

_ACTIVATIONS = {"relu": mtf.relu, "tanh": mtf.tanh}


@dataclass(frozen=True, kw_only=True)
class Policy(Settings, Model):
    """Gives a number for each action, and a state's value. For other layers, write `represent`.

    The numbers are logits under PPO, means if actions are continuous, and values under DQN.

    Attributes:
        environment: What it acts in, which sets the sizes of its input and its output.
        convolutions: The channels, the window and the stride of each. They are for pictures.
        units: Those of each dense layer.
        shares_layers: The value comes from the same layers as the actions, and not from its own.
    """

    environment: Annotated[Environment, InstanceOf(Environment)]
    convolutions: Sequence[Sequence[int]] = ()
    units: Sequence[Count] = (100, 100)
    activation: Annotated[str, OneOf(*_ACTIVATIONS)] = "relu"
    shares_layers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer in self.convolutions:
            if not (isinstance(layer, list | tuple) and len(layer) == 3):
                raise UserError("Policy.convolutions is a list such as [(32, 5, 2), (32, 5, 2)].")
            for number in layer:
                check_count("Each number of Policy.convolutions", number)
        if self.convolutions and not self.environment.spaces.has_images:
            raise UserError(f"{self.environment.name} shows no pictures, for Policy.convolutions.")

    @property
    def example_format(self) -> EpisodeExamples:
        """An example is an observation."""
        settings = self.environment
        return EpisodeExamples(
            (settings.spaces.observation,), repr(settings), settings.eval_episodes
        )

    def default_objective(self) -> Objective:
        return PPO()

    def represent(self, observation: mtf.Tensor) -> mtf.Tensor:
        """From [batch, _stack, ...] to [batch, features]."""
        activation = _ACTIVATIONS[self.activation]
        x = mtf.to_float(observation)
        if self.environment.spaces.has_images:
            x = join(mtf.unstack(x / 255, x.shape[1]), "_stacked")
        for number, (channels, window, stride) in enumerate(self.convolutions):
            x = activation(
                conv2d(x, f"convolution_{number}", channels, window, stride, gain=2**0.5)
            )
        batch, *dims = x.shape
        x = mtf.reshape(x, [batch, mtf.Dimension("_inputs", mtf.Shape(dims).size)])
        for number, size in enumerate(self.units):
            # With every second layer whole, a split costs one sum for two layers.
            units = mtf.Dimension("_units" if number % 2 else "d_ff", size)
            x = activation(
                linear(x, f"dense_{number}", [x.shape[-1]], [units], gain=2**0.5, use_bias=True)
            )
        return x

    def action_outputs(self, observation: mtf.Tensor) -> mtf.Tensor:
        """[batch, _actions]. They start near 0."""
        actions = mtf.Dimension("_actions", self.environment.spaces.actions)
        with scope("policy"):
            x = self.represent(observation)
            return linear(
                x, "actions", [x.shape[-1]], [actions], gain=0.01, use_bias=True, gives_logits=True
            )

    def log_stddev(self, means: mtf.Tensor) -> mtf.Tensor:
        """For continuous actions, the logarithm of each number's deviation."""
        return weight(means.mesh, "policy/log_stddev", [means.shape[-1]], Constant(0))

    def value(self, observation: mtf.Tensor) -> mtf.Tensor:
        """The discounted sum of the rewards that each state is expected to lead to."""
        with scope("policy" if self.shares_layers else "value"):
            x = self.represent(observation)
        return linear(x, "value/output", [x.shape[-1]], [], use_bias=True)

    def predict(self, batch: Any) -> mtf.Tensor:
        """The best action for each observation. A continuous one is not clipped."""
        outputs = self.action_outputs(batch[OBSERVATION])
        is_continuous = self.environment.spaces.are_continuous
        return outputs if is_continuous else mtf.argmax(outputs, outputs.shape[-1])
