"""What `--data` and `--input` name, for a model of speech."""

import functools
import hashlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_lib.data.fields import find_name
from mtf_lib.data.readers.example_files import ExampleFile
from mtf_lib.data.readers.formats import holds_records
from mtf_lib.data.readers.listing import paths_of
from mtf_lib.data.readers.media_tables import MediaFile, media_records
from mtf_lib.data.readers.sources import PREFIXES
from mtf_lib.data.readers.token_records import holds_token_records
from mtf_lib.data.reading import Notes, Reading
from mtf_lib.data.sound.recordings import SUFFIXES, Recording, as_recording, open_recording
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

_FILE_NAMES = (
    *("audio", "path", "file", "file_name", "filename", "sound", "audio_path", "audio_filepath"),
    *("wav", "wav_filename", "column 1"),
)
_TEXT_NAMES = ("text", "transcript", "transcription", "sentence", "column 2")


@dataclass(frozen=True)
class Utterance:
    """A recording, and what is said in it."""

    recording: Recording
    text: str


def digest_of(utterances: Sequence[Utterance]) -> str:
    """A hash that tells some data from other data, wherever its folder is moved."""
    digest = hashlib.sha256()
    for x in utterances:
        facts = posixpath.basename(x.recording.name), x.recording.size, x.text
        digest.update(ascii(facts).encode())
    return digest.hexdigest()[:32]


def _in_example_file(path: str) -> Iterator[Utterance]:
    """Tensor2Tensor's records: `waveforms` at 16 kHz, and the bytes of the text in `targets`."""
    examples = ExampleFile(path)

    def samples(number: int) -> np.ndarray:
        values = np.float32(examples.read(number)["waveforms"])
        return as_recording(values, examples.where(number)).read()

    for number in range(len(examples)):
        lists = examples.read(number, "waveforms", "targets")
        where = examples.where(number)
        if not all(token in range(ByteVocabulary.size) for token in lists["targets"]):
            raise UserError(f"{where}: 'targets' must be the ids of bytes.")
        recording = Recording(where, len(lists["waveforms"]), functools.partial(samples, number))
        yield Utterance(recording, ByteVocabulary().decode(lists["targets"]))


def _in_pattern(pattern: str, reading: Reading, notes: Notes) -> Iterator[Utterance]:
    paths = [] if pattern.startswith(PREFIXES) else paths_of(pattern)
    if example_files := list(filter(holds_token_records, paths)):
        if others := sorted(set(paths) - set(example_files)):
            log.warning(
                "Left out %d file(s) beside the records, such as %s.", len(others), others[0]
            )
        for path in example_files:
            yield from _in_example_file(path)
        return
    for file, record, (text,) in media_records(pattern, (_FILE_NAMES, _TEXT_NAMES), reading, notes):
        yield Utterance(open_recording(file), record.text(text, numbers_too=True).strip())


def read_utterances(patterns: Sequence[str], reading: Reading) -> list[Utterance]:
    """The rows of some tables of files and transcripts."""
    if not patterns:
        raise UserError("A model of speech needs --data: a table of sound files and transcripts.")
    notes = Notes()
    found = (x for pattern in patterns for x in _in_pattern(pattern, reading, notes))
    utterances = list(progress_bar("Opening", iterable=found, unit=" recordings", leave=False))
    if not utterances:
        raise UserError(f"{patterns[0]} holds no recording.")
    if silent := [x.recording.name for x in utterances if not x.text]:
        log.warning("%d transcript(s) are empty, such as that of %s.", len(silent), silent[0])
    return utterances


def given_utterances(given: Any, name: str) -> list[Utterance]:
    """Those of a dict with the lists 'audio' and 'text'."""
    keys = [find_name(given, x) for x in (_FILE_NAMES, _TEXT_NAMES) if isinstance(given, Mapping)]
    if not keys or None in keys:
        raise UserError(f"{name} must be a dict with the lists 'audio' and 'text', or paths.")
    sounds, texts = (list(given[key]) for key in keys)
    if len(sounds) != len(texts) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name} needs one text for each of its {len(sounds)} recordings.")
    return [
        Utterance(as_recording(sound, f"Recording {number} of {name}"), text.strip())
        for number, (sound, text) in enumerate(zip(sounds, texts, strict=True), 1)
    ]


def recordings_in(pattern: str, reading: Reading) -> list[Recording]:
    """The sound files of a path, a folder or a glob, or else those that its tables name."""
    notes = Notes()
    paths = paths_of(pattern, notes)
    sounds = [path for path in paths if path.lower().endswith(SUFFIXES)]
    if not sounds and (len(paths) > 1 or holds_records(paths[0])):
        rows = media_records(pattern, [_FILE_NAMES], reading, notes)
        return [open_recording(file) for file, *_ in rows]
    if sounds and len(sounds) < len(paths):
        example = min(set(paths) - set(sounds))
        log.warning("Left out %d other file(s), such as %s.", len(paths) - len(sounds), example)
    return [open_recording(MediaFile(path)) for path in sounds or paths]
