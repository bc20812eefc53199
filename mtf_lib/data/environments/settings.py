"""Which environment a policy acts in, and what it sees of that."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, NamedTuple

from mtf_lib.data.features import Feature
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.extras import import_extra
from mtf_lib.system.settings import Count, CountOrZero, Positive, Rate, Settings, Whole

OBSERVATION = "observation"
MAX_EPISODE_STEPS = 10**7


class Spaces(NamedTuple):
    """What a policy reads and gives.

    Attributes:
        observation: The last frames, [_stack, rows, columns, _colors] or [_stack, _features].
        actions: How many there are to choose from, or if they `are_continuous` their numbers.
    """

    observation: Feature
    actions: int
    are_continuous: bool

    @property
    def has_images(self) -> bool:
        """Whether a frame is a picture, from 0 to 255."""
        return len(self.observation.dims) == 4


@dataclass(frozen=True, repr=False)
class Environment(Settings):
    """One of Gymnasium's, with its wrappers in the order of these settings.

    Attributes:
        name: Such as 'CartPole-v1', or 'MODULE:NAME' to import the module that registers it.
        arguments: For `gymnasium.make`.
        max_steps: Cuts an episode off. None keeps the environment's own limit, or else 100,000.
        no_ops: An episode begins with up to this many steps of the action 0.
        sticky_rate: The chance that the last action is repeated in the place of the new one.
        frame_skip: An action lasts this many steps. A picture is the maximum of the last two.
        image_size: Stretches a picture to one size, or to rows and columns.
        grey: Drops a picture's colour.
        frame_stack: How many of the last frames the policy sees.
        clip_rewards: Training sees each reward's sign, and then that times `reward_scale`. A score
            is always the sum of the environment's own rewards.
        reward_scale: Multiplies the rewards that training sees.
        eval_episodes: How many an evaluation plays. With 0 there is none.
    """

    name: str | None = None
    _: KW_ONLY
    arguments: Mapping[str, Any] = field(default_factory=dict)
    max_steps: Annotated[int, Whole(most=MAX_EPISODE_STEPS)] | None = None
    no_ops: CountOrZero = 0
    sticky_rate: Rate = 0.0
    frame_skip: Count = 1
    image_size: int | Sequence[int] | None = None
    grey: bool = False
    frame_stack: Annotated[int, Whole(most=64)] = 1
    clip_rewards: bool = False
    reward_scale: Positive = 1.0
    eval_episodes: Annotated[int, Whole(0, 10**6)] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.name, str) and self.name):
            raise UserError("A policy needs an --environment, such as CartPole-v1.")
        if self.size and len(self.size) != 2:
            raise UserError(f"Environment.image_size is one number or two, not {self.size}.")
        for side in self.size:
            check_count("Environment.image_size", side, most=4096)

    def __repr__(self) -> str:
        """With its spaces, since compiled steps are kept by this, and its code may change."""
        return f"Environment{(*dataclasses.astuple(self), self.spaces)}"

    @property
    def size(self) -> tuple[int, ...]:
        """The rows and the columns of `image_size`, if that is set."""
        if self.image_size is None:
            return ()
        if isinstance(self.image_size, Sequence):
            return tuple(self.image_size)
        return self.image_size, self.image_size

    def _making(self) -> Any:
        import_extra("gymnasium", "rl", "An environment")
        return importlib.import_module("mtf_lib.data.environments.making")

    def make(self, render_mode: str | None = None) -> Any:
        """A new, wrapped instance."""
        return self._making().wrapped(self, render_mode)

    @functools.cached_property
    def spaces(self) -> Spaces:
        """The sizes of its observations and its actions."""
        with self.make() as instance:
            return self._making().spaces_of(instance)
