"""Making an environment with Gymnasium's wrappers. Only this and `games.py` import Gymnasium."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from PIL import Image

from mtf_lib.data.environments import games
from mtf_lib.data.environments.settings import OBSERVATION, Environment, Spaces
from mtf_lib.data.features import Feature
from mtf_lib.data.images.pictures import from_array
from mtf_lib.system.errors import UserError

_USUAL_MAX_STEPS = 100_000

gymnasium.register("mtf/Catch-v0", f"{games.__name__}:Catch")
gymnasium.register("mtf/TicTacToe-v0", f"{games.__name__}:TicTacToe")


class _NoOps(gymnasium.Wrapper):
    """Begins an episode with some steps of the action 0, short of any that ends it."""

    def __init__(self, env: gymnasium.Env, most: int) -> None:
        super().__init__(env)
        self._most = most

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self._most + 1)):
            observation, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                return self.env.reset(seed=seed, options=options)
        return observation, info


class _SkippingFrames(gymnasium.Wrapper):
    """Repeats an action, and shows the maximum of the last two frames.

    Gymnasium's own wrapper shows older frames if the episode ends before the repeats do.
    """

    def __init__(self, env: gymnasium.Env, count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        frames, total = [], 0.0
        for _ in range(self._count):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(copy.copy(frame))
            total += float(reward)
            if terminated or truncated:
                break
        # The maximum shows what flickers in a picture, and would mean nothing for a vector.
        shown = np.max(frames[-2:], axis=0) if _shows_images(self.env) else frame
        return shown, total, terminated, truncated, info


def _shows_images(env: gymnasium.Env) -> bool:
    space = env.observation_space
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return is_bytes and len(space.shape or ()) > 1 and (space.shape or ())[2:] in ((), (1,), (3,))


def _with_our_frames(env: gymnasium.Env, settings: Environment) -> gymnasium.Env:
    """Its frames become pictures of [rows, columns, colors], or else vectors."""
    if not _shows_images(env):
        if settings.size or settings.grey:
            raise UserError(
                f"{settings.name} shows no pictures, so it takes no image_size or grey."
            )
        return wrappers.FlattenObservation(env)
    rows, columns, *colors = env.observation_space.shape or ()
    rows, columns = settings.size or (rows, columns)
    shape = rows, columns, 3 if colors == [3] and not settings.grey else 1

    # Gymnasium's own wrapper for this would need OpenCV.
    def fit(frame: np.ndarray) -> np.ndarray:
        image = from_array(frame).convert("RGB" if shape[2] == 3 else "L")
        return np.asarray(image.resize((columns, rows), Image.Resampling.BOX)).reshape(shape)

    return wrappers.TransformObservation(env, fit, spaces.Box(0, 255, shape, np.uint8))


def _with_our_actions(env: gymnasium.Env, settings: Environment) -> gymnasium.Env:
    """Its actions become numbers from 0, or vectors that are clipped to its bounds."""
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        return wrappers.TransformAction(
            env, lambda x: int(x + space.start), spaces.Discrete(space.n)
        )
    if not isinstance(space, spaces.Box):
        raise UserError(f"The actions of {settings.name} are {space}, and not Discrete or Box.")
    if settings.no_ops:
        raise UserError(f"The actions of {settings.name} are continuous, so it takes no no_ops.")

    def clip(action: np.ndarray) -> np.ndarray:
        return np.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)

    return wrappers.TransformAction(env, clip, spaces.flatten_space(space))


def wrapped(settings: Environment, render_mode: str | None) -> gymnasium.Env:
    """The environment that `settings` describe."""
    arguments = {**settings.arguments, **({"render_mode": render_mode} if render_mode else {})}
    try:
        env = gymnasium.make(settings.name or "", settings.max_steps, **arguments)
    except Exception as error:  # An environment may refuse its arguments in any way.
        reason = f"{type(error).__name__}: {error}"
        raise UserError(f"Cannot make the environment {settings.name}. {reason}") from error
    if render_mode and render_mode not in env.metadata.get("render_modes", ()):
        raise UserError(f"{settings.name} has no render mode '{render_mode}', which this needs.")
    if not (env.spec and env.spec.max_episode_steps):
        env = wrappers.TimeLimit(env, _USUAL_MAX_STEPS)
    env = _with_our_actions(env, settings)
    if settings.no_ops:
        env = _NoOps(env, settings.no_ops)
    if settings.sticky_rate:
        env = wrappers.StickyAction(env, settings.sticky_rate)
    if settings.frame_skip > 1:
        env = _SkippingFrames(env, settings.frame_skip)
    return wrappers.FrameStackObservation(_with_our_frames(env, settings), settings.frame_stack)


def spaces_of(env: gymnasium.Env) -> Spaces:
    """The sizes of a wrapped environment's observations and actions."""
    shape = env.observation_space.shape or ()
    names = ("_stack", "rows", "columns", "_colors") if len(shape) == 4 else ("_stack", "_features")
    dims = tuple(zip(names, map(int, shape), strict=True))
    observation = Feature(OBSERVATION, dims, "int32" if len(shape) == 4 else "float32")
    return Spaces(
        observation, int(spaces.flatdim(env.action_space)), isinstance(env.action_space, spaces.Box)
    )
