"""Reading sound, as one channel at 16 kHz."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from mtf_lib.data.readers.media_tables import MediaFile
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.extras import import_extra

SAMPLE_RATE = 16_000
SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph")
MAX_HOURS = 4
_RATES = range(4_000, 384_001)
_BLOCK_SAMPLES = 2**20
_MAX_SAMPLES = MAX_HOURS * 3600 * 48_000
# An MP3's first frame may hold its length. Other tags, such as a cover, can come before it.
_LENGTH_TAG = re.compile(rb"\0(Xing|Info|VBRI)\0")
_TAG_BYTES = 2**20
_MP3_FRAME = re.compile(rb"\xff[\xe0-\xff]")
# A long recording is cut within this last share of a piece, where a tenth of a second is quietest.
_CUT_SHARE = 0.2
_PAUSE = SAMPLE_RATE // 10


@dataclass(frozen=True)
class Recording:
    """Some sound, which is read when it is needed.

    Attributes:
        name: What messages call it.
        size: Its number of samples at 16 kHz.
        read: Gives those, as floats from -1 to 1.
    """

    name: str
    size: int
    read: Callable[[], np.ndarray]


@contextmanager
def _opened(file: MediaFile) -> Iterator[tuple[Any, IO[bytes]]]:
    """The file as libsndfile reads it, and its bytes. Failures inside become messages."""
    soundfile = import_extra("soundfile", "audio", "Reading sound")
    if file.name.lower().endswith(".raw"):
        raise UserError(f"{file.name} does not say its rate or its format. Save it as WAV.")
    try:
        with files.reading_input(file.name), file.open() as raw, soundfile.SoundFile(raw) as sound:
            yield sound, raw
    except soundfile.LibsndfileError as error:
        raise UserError(
            f"Cannot read {file.name} as sound: {error.error_string} Give WAV, FLAC, Ogg or MP3."
        ) from None


def _checked(samples: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise UserError(f"{name} has samples that are not finite numbers.")
    return samples.astype(np.float32)


def _read(file: MediaFile) -> np.ndarray:
    """The mean of a file's channels, resampled."""
    from scipy.signal import resample_poly  # It takes long to import.

    with _opened(file) as (sound, _):
        rate = sound.samplerate
        size = max(_BLOCK_SAMPLES // sound.channels, 1)
        blocks = [np.zeros(0, np.float32)]
        while len(block := sound.read(size, "float32", always_2d=True)):
            blocks.append(block.mean(axis=1))
    samples = np.concatenate(blocks)
    if rate != SAMPLE_RATE and len(samples):
        samples = resample_poly(samples, SAMPLE_RATE, rate)
    return _checked(samples, file.name)


def _counted_samples(file: MediaFile) -> int | None:
    """Those of an MP3 with no tag of its length, which libsndfile guesses. None if it has one."""
    with files.reading_input(file.name), file.open() as raw:
        if _LENGTH_TAG.search(raw.read(_TAG_BYTES)):
            return None
    with _opened(file) as (sound, raw):
        blocks = iter(lambda: len(sound.read(_BLOCK_SAMPLES, "float32")), 0)
        count = sum(blocks)
        if _MP3_FRAME.match(raw.read(2)):
            raise UserError(
                f"{file.name} has a variable bit rate and does not say how long it is, so only a "
                "part of it can be read. Convert it to WAV or FLAC."
            )
    return count


def open_recording(file: MediaFile) -> Recording:
    """A sound file of any rate and any number of channels. Only its header is read now."""
    with _opened(file) as (sound, _):
        rate, count, is_mp3 = sound.samplerate, sound.frames, sound.format == "MP3"
    if rate not in _RATES:
        raise UserError(f"{file.name} has {rate} samples a second, not 4,000 to 384,000.")
    if count > min(MAX_HOURS * 3600 * rate, _MAX_SAMPLES):
        raise UserError(
            f"{file.name} is longer than the limit of {MAX_HOURS} hours at up to 48 kHz, or does "
            "not say how long it is."
        )
    count = (is_mp3 and _counted_samples(file)) or count
    return Recording(file.name, math.ceil(count * SAMPLE_RATE / rate), lambda: _read(file))


def as_recording(given: Any, name: str) -> Recording:
    """What a program hands over: a path, or an array of floats at 16 kHz."""
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        return open_recording(MediaFile(files.absolute(str(given))))
    samples = np.asarray(given)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise UserError(f"{name} must be a path, or one channel of floats at 16 kHz.")
    samples = _checked(samples, name)
    return Recording(name, len(samples), lambda: samples)


def in_pieces(samples: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Pieces of up to `most` samples, each cut at a quiet moment near its end."""
    while len(samples) > most:
        pauses = max(int(most * _CUT_SHARE) // _PAUSE, 1)
        width = min(_PAUSE, most)
        first = most - pauses * width
        energy = np.square(samples[first:most]).reshape(pauses, width).sum(axis=1)
        cut = first + int(energy.argmin()) * width + (width + 1) // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples
