"""Made-up clips of a moving shape, which leaves at one edge and comes back at the other."""

import itertools

import numpy as np

from mtf_lib.data.readers.generated import PREFIX
from mtf_lib.data.video.clips import ACTIONS, FRAMES, REWARDS, Clips
from mtf_lib.system.errors import UserError, suggest

TASKS = ("moving_square", "moving_shapes", "stochastic_square", "steered_square")
SIZES = {"train": 100_000, "validation": 256}
DIRECTIONS = np.array([x for x in itertools.product((-1, 0, 1), repeat=2) if any(x)])


def _first_frame(task: str, shape: tuple[int, ...], random: np.random.RandomState) -> np.ndarray:
    """The shape in the top left corner. It is a quarter as high as the frame."""
    side = max(min(shape[:2]) // 4, 1)
    frame = np.zeros(shape, np.uint8)
    if task != "moving_shapes":
        frame[:side, :side] = 255
        return frame
    row, column = np.mgrid[:side, :side] - (side - 1) / 2
    square, disc, triangle = row < side, row**2 + column**2 <= side**2 / 4, column <= row
    inside = (square, disc, triangle)[random.randint(3)]
    frame[:side, :side][inside] = random.choice([96, 176, 255], shape[2])
    return frame


def _clip(task: str, split: str, number: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    count, *frame_shape = shape
    size = np.array(frame_shape[:2])
    random = np.random.RandomState([list(SIZES).index(split), number])
    while True:
        start, direction = random.randint(size), random.randint(len(DIRECTIONS))
        # One in eight of these belongs to the validation split alone.
        if ((start @ (3, 5) + direction) % 8 == 0) == (split == "validation"):
            break
    actions = np.full(count, direction)
    if task == "steered_square":
        actions = random.randint(len(DIRECTIONS), size=count)
    if task == "stochastic_square":
        start = size * 3 // 8
    moves = DIRECTIONS[actions] * max(size.min() // 8, 1)
    places = start + np.cumsum(moves, axis=0) - moves
    first = _first_frame(task, tuple(frame_shape), random)
    clip = {FRAMES: np.stack([np.roll(first, place, (0, 1)) for place in places])}
    if task != "steered_square":
        return clip
    ends_on_the_left = (places + moves)[:, 1] % size[1] < size[1] // 2
    return clip | {ACTIONS: actions, REWARDS: ends_on_the_left.astype(np.int32)}


def generated_clips(pattern: str, default_split: str, shape: tuple[int, ...]) -> Clips:
    """Those of `generated:TASK[@SPLIT]`, each of `shape`: [frames, rows, columns, colors]."""
    task, _, split = pattern.removeprefix(PREFIX).partition("@")
    split = split or default_split
    if task not in TASKS or split not in SIZES:
        raise UserError(
            f"{pattern} is no video.{suggest(task, set(TASKS) - {task})} Those are "
            f"{', '.join(TASKS)}, each @train or @validation."
        )
    lengths = np.full(SIZES[split], shape[0])

    def read(number: int, span: slice) -> dict[str, np.ndarray]:
        return {name: x[span] for name, x in _clip(task, split, number, shape).items()}

    return Clips(pattern, f"{task} {split}", lengths, read)
