"""Examples that are some frames of a clip, with any actions and rewards."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_lib.data.arrays import checked_values
from mtf_lib.data.examples.arrays import ArrayExamples
from mtf_lib.data.features import Example, Feature, HostBatch
from mtf_lib.data.images.pictures import fitted, from_array
from mtf_lib.data.in_memory import name_in_messages
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows, array_batch
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import SPLITS, DataFiles
from mtf_lib.data.video.clips import FRAMES, REWARDS, Clips
from mtf_lib.data.video.sources import of_arrays, open_clips
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


@dataclass(frozen=True)
class VideoExamples(ArrayExamples):
    """The `arrays` all begin with the frames: some that are given, and then those to predict.

    Attributes:
        given: How many frames are given.
        predicts: A row is the beginning of a clip, with zeros in the place of the later frames.
    """

    medium = "video"
    description = "the frames of a clip"

    given: int = 1
    predicts: bool = False

    def only(self, features: Sequence[Feature]) -> "VideoExamples":
        return replace(self, arrays=tuple(features), predicts=True)

    def beginnings(self, sources: Sequence[Clips], span: range | None = None) -> "VideoRows":
        """The start of each clip: its given frames, and any actions that the later ones need."""
        arrays = [x for x in self.arrays if x.name != REWARDS]
        return VideoRows(sources, arrays, None, span, self.given)

    def clips_in(self, patterns: Sequence[str], setting: str = "evaluation") -> list[Clips]:
        """The clips that some patterns name."""
        return open_clips(patterns, SPLITS[setting], self.arrays[0].shape)

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        return _VideoData(data, self).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        return _VideoData(data, self).held_out_rows()

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """The rows of a dict of clips. A `tf.data.Dataset` is read as plain arrays."""
        if not isinstance(given, Mapping):
            return super().rows_in_memory(given, data, row_format, training)
        clips = [of_arrays(given, name_in_messages(training))]
        return _VideoData(data, self).all_rows(clips, training)


class VideoRows(Rows):
    """Runs of consecutive frames, each as long as `features` say.

    Args:
        span: The numbers of the clips to use, counting through all the sources.
        stride: The frames from the start of one run to the next. None takes each clip's first.
        given: If set, only this many frames are read, and the later ones are zeros.
    """

    def __init__(
        self,
        sources: Sequence[Clips],
        features: Sequence[Feature],
        stride: int | None,
        span: range | None = None,
        given: int | None = None,
    ) -> None:
        self._sources = sources
        self._features = features
        self._stride = stride or 0
        self._given = given
        self._count = given if given and len(features) == 1 else features[0].shape[0]
        self._first_clips = np.cumsum([0, *(len(x.lengths) for x in sources)])
        self._span = span or range(self._first_clips[-1])
        lengths = np.concatenate([x.lengths for x in sources])[self._span.start : self._span.stop]
        spare = lengths - self._count
        runs = np.where(spare < 0, 0, spare // stride + 1 if stride else 1)
        self._first_rows = np.cumsum([0, *runs])
        name = sources[0].name + (" and others" if sources[1:] else "")
        if not runs.any():
            raise UserError(
                f"{name} has no clip with the {self._count} frames that the model needs."
            )
        if too_short := np.count_nonzero(spare < 0):
            log.warning(
                "Left out %d clip(s) of %s, with under %d frames.", too_short, name, self._count
            )
        facts = [x.identity for x in sources], features, stride, self._span
        self.fingerprint = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def _locate(self, row: int) -> tuple[Clips, int, int]:
        """A row's source, the number of its clip there, and its first frame."""
        clip = int(np.searchsorted(self._first_rows, row, "right")) - 1
        start = int(row - self._first_rows[clip]) * self._stride
        clip += self._span.start
        source = int(np.searchsorted(self._first_clips, clip, "right")) - 1
        return self._sources[source], int(clip - self._first_clips[source]), start

    def where(self, row: int) -> str:
        """What messages call the clip of a row."""
        source, number, _ = self._locate(row)
        return source.name + (f", clip {number + 1}" if len(source.lengths) > 1 else "")

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        source, number, start = self._locate(row)
        clip = source.read(number, slice(start, start + self._count))
        example = {}
        for feature in self._features:
            if feature.name not in clip:
                raise UserError(f"{source.name} has no '{feature.name}', which the model reads.")
            values = clip[feature.name]
            if feature.name == FRAMES and values.shape[1:] != feature.shape[1:]:
                values = np.stack([fitted(from_array(x), feature.shape[1:]) for x in values])
            if feature.name == FRAMES and self._given:
                unknown = [(0, feature.shape[0] - self._given), (0, 0), (0, 0), (0, 0)]
                values = np.pad(values[: self._given], unknown)
            what = f"'{feature.name}' of {self.where(row)}"
            example[feature.name] = checked_values(np.asarray(values), feature, what)
        yield example

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        return array_batch(self._features, batch_size, rows)


@dataclass(frozen=True)
class _VideoData(SplitData[list[Clips]]):
    """Training reads every run of frames, and evaluation those that do not overlap."""

    examples: VideoExamples

    def open(self, setting: str) -> list[Clips]:
        return self.examples.clips_in(self.files.listed(setting), setting)

    def describe(self, opened: list[Clips]) -> tuple[str, int, str]:
        return opened[0].name, sum(len(x.lengths) for x in opened), "clip(s)"

    def rows(self, opened: list[Clips], span: range, training: bool) -> Rows:
        if self.examples.predicts:
            return self.examples.beginnings(opened, span)
        arrays = self.examples.arrays
        return VideoRows(opened, arrays, 1 if training else arrays[0].shape[0], span)
