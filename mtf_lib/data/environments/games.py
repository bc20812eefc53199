"""Two small games."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

_LINES = np.array(
    [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
)
_ZOOM = 16


class _BoardGame(gymnasium.Env):
    """Shows a board of numbers, as text or as a picture."""

    metadata: ClassVar[dict] = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # type: ignore[misc]
    board: np.ndarray

    def __init__(self, render_mode: str | None) -> None:
        self.render_mode = render_mode

    def render(self) -> Any:
        if self.render_mode == "ansi":
            return "\n".join(" ".join(".XO"[cell] for cell in row) for row in self.board)
        shades = np.array([[0, 0, 0], [255, 255, 255], [255, 128, 0]], np.uint8)[self.board]
        return shades.repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)


class Catch(_BoardGame):
    """A ball falls, and a paddle in the last row goes left (1), right (2) or stays (0).

    Catching the ball earns 1, and missing it -1. A frame is a grey picture.
    """

    def __init__(self, size: int = 8, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self._size = size
        self.observation_space = spaces.Box(0, 255, (size, size, 1), np.uint8)
        self.action_space = spaces.Discrete(3)

    def _frame(self) -> np.ndarray:
        self.board = np.zeros((self._size, self._size), int)
        self.board[-1, self._paddle] = 2
        self.board[self._row, self._column] = 1
        return np.array([0, 255, 128], np.uint8)[self.board][..., np.newaxis]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row = 0
        self._column, self._paddle = self.np_random.integers(self._size, size=2)
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._paddle = min(max(self._paddle + (0, -1, 1)[action], 0), self._size - 1)
        self._row += 1
        has_landed = self._row == self._size - 1
        reward = (1.0 if self._paddle == self._column else -1.0) if has_landed else 0.0
        return self._frame(), reward, has_landed, False, {}


class TicTacToe(_BoardGame):
    """The policy begins, against an opponent who plays at random. Cells are 0 to 8, row by row.

    A win earns 1. A loss, or choosing a cell that is taken, earns -1.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.MultiDiscrete([3] * 9)
        self.action_space = spaces.Discrete(9)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.board = np.zeros((3, 3), np.int64)
        return self.board.flatten(), {}

    def _result(self, action: int) -> float | None:
        """Plays both moves. The reward if that ends the game, and otherwise None."""
        cells = self.board.ravel()
        if cells[action]:
            return -1.0
        cells[action] = 1
        if (cells[_LINES] == 1).all(axis=1).any():
            return 1.0
        if cells.all():
            return 0.0
        cells[self.np_random.choice(np.flatnonzero(cells == 0))] = 2
        return -1.0 if (cells[_LINES] == 2).all(axis=1).any() else None

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self._result(action)
        return self.board.flatten(), reward or 0.0, reward is not None, False, {}
