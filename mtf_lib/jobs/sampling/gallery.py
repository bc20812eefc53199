"""Writing sampled images where people can see them."""

import time

import numpy as np

from mtf_lib.compat.tensorflow import tf1
from mtf_lib.data.images.pictures import as_png
from mtf_lib.jobs.events import event_writer
from mtf_lib.system import files

_MOST_IN_TENSORBOARD = 64


class Gallery:
    """PNG files in `folder`. The first few also go to TensorBoard, in `events`."""

    def __init__(self, folder: str, events: str, step: int) -> None:
        files.make_folder(folder)
        self._folder, self._events, self._step = folder, events, step
        self._shown: list[object] = []

    def add(self, number: int, values: np.ndarray) -> str:
        path, content = f"{self._folder}/{number:06d}.png", as_png(values)
        files.write_atomically(path, content)
        if number < _MOST_IN_TENSORBOARD:
            height, width, colors = values.shape
            image = tf1.Summary.Image(
                height=height, width=width, colorspace=colors, encoded_image_string=content
            )
            self._shown.append(tf1.Summary.Value(tag=f"samples/{number}", image=image))
        return path

    def close(self) -> None:
        def write() -> None:
            files.gfile.makedirs(self._events)
            with event_writer(self._events) as writer:
                summary = tf1.Summary(value=self._shown)
                event = tf1.Event(wall_time=time.time(), step=self._step, summary=summary)
                writer.write(event.SerializeToString())

        files.retrying(f"write TensorBoard events in {self._events}", write)
