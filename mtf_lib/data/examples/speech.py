"""Examples that are a recording and its transcript."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.examples.text import scored_tokens
from mtf_lib.data.features import TEXT_FEATURES, UNSCORED, Example, Feature, HostBatch
from mtf_lib.data.in_memory import name_in_messages
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows, packed_batch, read_in_threads
from mtf_lib.data.sound.recordings import SAMPLE_RATE
from mtf_lib.data.sound.sources import Utterance, digest_of, given_utterances, read_utterances
from mtf_lib.data.sound.spectra import Spectrum
from mtf_lib.data.splitting import SplitData
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

SOUND = "sound"
# How many of a row's frames are real.
FRAME_COUNT = "frame_count"


@dataclass(frozen=True)
class SpeechExamples(Examples):
    """A row holds one recording's frames, and the tokens of its transcript.

    Attributes:
        prompt_ids: The decoder reads these after its start, and they count in no loss.
        text_prefix: Stands before each transcript.
    """

    medium = "sound"
    description = "a recording and its transcript"
    targets_are_text = True

    spectrum: Spectrum
    prompt_ids: tuple[int, ...] = ()
    text_prefix: str = ""

    @property
    def count_names(self) -> tuple[str, ...]:
        return ("tokens",)

    @property
    def sound_features(self) -> list[Feature]:
        """The arrays that the encoder reads."""
        spectrum = self.spectrum
        dims = ("length", spectrum.max_frames), ("_bands", spectrum.bands)
        sound = Feature(SOUND, (*dims, ("_orders", spectrum.orders)), "float32")
        return [sound, Feature(FRAME_COUNT, ())]

    def features(self, length: int, target_length: int | None = None) -> list[Feature]:
        """The sound, and a transcript of `length` tokens."""
        text = (Feature(name, (("length", length),)) for name in TEXT_FEATURES)
        return [*self.sound_features, *text]

    def mask(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        return scored_tokens(batch)

    def sound_batch(self, batch_size: int, samples: Mapping[int, np.ndarray]) -> HostBatch:
        """The encoder's arrays, with the frames of `samples[i]` in row i."""
        batch = {x.name: np.zeros((batch_size, *x.shape), x.dtype) for x in self.sound_features}

        def fill(place: int) -> None:
            # A header may understate the length by a few samples.
            frames = self.spectrum(samples[place][: self.spectrum.max_samples])
            batch[SOUND][place, : len(frames)] = frames
            batch[FRAME_COUNT][place] = len(frames)

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, samples))
        return batch

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        return _SpeechData(data, self, row_format).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        return _SpeechData(data, self, row_format).held_out_rows()

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        name = name_in_messages(training)
        return SpeechRows(given_utterances(given, name), self, row_format, name)

    def traits(self) -> dict[str, object]:
        return super().traits() | {"spectrum and prompt": [self.spectrum, self.prompt_ids]}


class SpeechRows(Rows):
    """The utterances that fit in a row. The others are counted.

    Attributes:
        utterances: Those that fit.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        examples: SpeechExamples,
        row_format: RowFormat,
        name: str,
    ) -> None:
        self._examples = examples
        self._vocabulary = row_format.vocabulary
        self.lengths = dict.fromkeys(TEXT_FEATURES, row_format.length)
        texts = [x.text and examples.text_prefix + x.text for x in utterances]
        room = row_format.length - len(examples.prompt_ids) - 1
        seconds = examples.spectrum.max_samples / SAMPLE_RATE
        limits = f"{seconds:g} s (max_frames) or {room} tokens (sequence_length)"
        self.utterances: list[Utterance] = []
        self._ids: list[np.ndarray] = []
        for utterance, ids in zip(utterances, self._vocabulary.encode_all(texts), strict=True):
            if utterance.recording.size <= examples.spectrum.max_samples and len(ids) <= room:
                self.utterances.append(utterance)
                self._ids.append(ids)
            elif row_format.truncate == "error":
                raise UserError(f"{utterance.recording.name} is longer than {limits}.")
        if not self.utterances:
            raise UserError(f"{name} has no recording of up to {limits}.")
        if left_out := len(utterances) - len(self.utterances):
            log.warning("Left out %d recording(s) of %s, longer than %s.", left_out, name, limits)
        self.fingerprint = digest_of(self.utterances)

    def __len__(self) -> int:
        return len(self.utterances)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """A row's one example: its tokens, and as `sound` its samples."""
        prompt = self._examples.prompt_ids
        yield {
            "inputs": np.array([self._vocabulary.start_id, *prompt, *self._ids[row]]),
            "targets": np.array(
                [*[UNSCORED] * len(prompt), *self._ids[row], self._vocabulary.eos_id]
            ),
            SOUND: self.utterances[row].recording.read(),
        }

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        texts = read_in_threads(rows)
        samples = {place: example.pop(SOUND) for place, (example,) in texts.items()}
        sound = self._examples.sound_batch(batch_size, samples)
        return sound | packed_batch(self.lengths, batch_size, texts)


_Opened = tuple[str, list[Utterance]]


@dataclass(frozen=True)
class _SpeechData(SplitData[_Opened]):
    """Some `files` of recordings and transcripts."""

    examples: SpeechExamples
    row_format: RowFormat

    def open(self, setting: str) -> _Opened:
        patterns = self.files.listed(setting)
        name = ", ".join(patterns)
        utterances = read_utterances(patterns, self.files.reading())
        minutes = sum(x.recording.size for x in utterances) / SAMPLE_RATE / 60
        log.info("Data: %d recording(s) of %.1f minutes, from %s", len(utterances), minutes, name)
        return name, utterances

    def describe(self, opened: _Opened) -> tuple[str, int, str]:
        name, utterances = opened
        return name, len(utterances), "recordings"

    def rows(self, opened: _Opened, span: range, training: bool) -> Rows:
        name, utterances = opened
        return SpeechRows(utterances[span.start : span.stop], self.examples, self.row_format, name)
