"""Writing sampled images where people can see them."""

import time

import numpy as np

from mtf_lib.compat.tensorflow import tf1
from mtf_lib.data.images.pictures import as_png, is_own_png
from mtf_lib.jobs.events import event_writer
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

_MOST_IN_TENSORBOARD = 64


def _file_name(number: int) -> str:
    return f"{number:06d}.png"


def check_free(folder: str, count: int) -> None:
    """Refuses a folder in which `count` samples would replace pictures that are no samples."""
    new_names = map(_file_name, range(count))
    for name in sorted(set(files.list_folder(folder)).intersection(new_names)):
        if not is_own_png(files.read_if_present(f"{folder}/{name}") or b""):
            raise UserError(
                f"The samples would replace {folder}/{name}, which is not marked as a sample. "
                "Choose another --output."
            )


class Gallery:
    """Writes images as PNG files in `folder`, and the first few as events in `events`."""

    def __init__(self, folder: str, events: str, step: int) -> None:
        """Makes the `folder` for PNG files. TensorBoard's events will go to `events`, at `step`."""
        files.make_folder(folder)
        self._folder = folder
        self._events_folder = events
        self._step = step
        self._summary_values: list[object] = []

    def add(self, number: int, values: np.ndarray) -> str:
        """Writes an image of [rows, columns, colors] under its number, and returns its path."""
        path = f"{self._folder}/{_file_name(number)}"
        content = as_png(values)
        files.write_atomically(path, content)
        if number < _MOST_IN_TENSORBOARD:
            height, width, colors = values.shape
            image = tf1.Summary.Image(
                height=height, width=width, colorspace=colors, encoded_image_string=content
            )
            self._summary_values.append(tf1.Summary.Value(tag=f"samples/{number}", image=image))
        return path

    def close(self) -> None:
        """Writes the first few images for TensorBoard."""

        def write() -> None:
            files.gfile.makedirs(self._events_folder)
            with event_writer(self._events_folder) as writer:
                summary = tf1.Summary(value=self._summary_values)
                event = tf1.Event(wall_time=time.time(), step=self._step, summary=summary)
                writer.write(event.SerializeToString())

        files.retrying(f"write TensorBoard events in {self._events_folder}", write)
