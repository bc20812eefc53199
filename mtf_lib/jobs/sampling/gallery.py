"""Writing images where people can see them."""

import math
import time
from collections.abc import Mapping

import numpy as np

from mtf_lib.compat.tensorflow import tf1
from mtf_lib.data.images.pictures import SHEET, as_png, contact_sheet, is_own_picture
from mtf_lib.jobs.events import event_writer
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MOST_ON_A_SHEET = 256
_MOST_IN_TENSORBOARD = 64


def _file_name(number: int) -> str:
    return f"{number:06d}.png"


def check_replaceable(path: str) -> None:
    """Refuses a path that holds a file other than one of our own pictures."""
    content = files.read_if_present(path)
    if content is not None and not is_own_picture(content):
        raise UserError(
            f"The samples would replace {path}, which is not marked as a sample. "
            "Choose another --output."
        )


def check_free(folder: str, count: int) -> None:
    """Refuses a folder in which `count` samples would replace pictures that are no samples."""
    new_names = [SHEET, *map(_file_name, range(count))]
    for name in sorted(set(files.list_folder(folder)).intersection(new_names)):
        check_replaceable(f"{folder}/{name}")


def square_sheet(pictures: list[np.ndarray], together: int = 1) -> np.ndarray:
    """A contact sheet that is about square, whose rows part no run of `together` pictures."""
    runs = math.ceil(math.sqrt(len(pictures)) / together)
    return contact_sheet(pictures, runs * together)


def write_events(folder: str, step: int, pictures: Mapping[str, np.ndarray]) -> None:
    """Gives TensorBoard some pictures of [rows, columns, colors], by their tags."""
    summary = tf1.Summary()
    for tag, values in pictures.items():
        height, width, colors = values.shape
        image = tf1.Summary.Image(
            height=height, width=width, colorspace=colors, encoded_image_string=as_png(values)
        )
        summary.value.add(tag=tag, image=image)

    def write() -> None:
        files.gfile.makedirs(folder)
        with event_writer(folder) as writer:
            event = tf1.Event(wall_time=time.time(), step=step, summary=summary)
            writer.write(event.SerializeToString())

    files.retrying(f"write TensorBoard events in {folder}", write)


class Gallery:
    """Writes images as PNG files and a contact sheet in `folder`, and some as events in `events`.

    Args:
        step: That of the events.
        together: This many images belong side by side on the sheet.
    """

    def __init__(self, folder: str, events: str, step: int, together: int = 1) -> None:
        files.make_folder(folder)
        self._folder = folder
        self._events_folder = events
        self._step = step
        self._together = together
        self._count = 0
        self._for_events: dict[str, np.ndarray] = {}
        self._on_the_sheet: list[np.ndarray] = []

    def add(self, values: np.ndarray, made_of: np.ndarray | None = None) -> str:
        """Writes the next image, of [rows, columns, colors], and returns its path.

        The sheet shows any image that it was `made_of` before it.
        """
        path = f"{self._folder}/{_file_name(self._count)}"
        files.write_atomically(path, as_png(values))
        if self._count < _MOST_IN_TENSORBOARD:
            self._for_events[f"samples/{self._count}"] = values
        if self._count < MOST_ON_A_SHEET:
            self._on_the_sheet += [values] if made_of is None else [made_of, values]
        self._count += 1
        return path

    def close(self) -> None:
        """Writes the sheet, and the first few images for TensorBoard."""
        path = f"{self._folder}/{SHEET}"
        files.write_atomically(path, as_png(square_sheet(self._on_the_sheet, self._together)))
        shown = min(self._count, MOST_ON_A_SHEET)
        log.info("%s shows %d of the %d images", path, shown, self._count)
        write_events(self._events_folder, self._step, self._for_events)
