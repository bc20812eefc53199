"""What `--data` and `--input` name, for a model of video."""

import hashlib
import math
import posixpath
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from mtf_lib.data.fields import find_name
from mtf_lib.data.images.pictures import decode_image, fitted
from mtf_lib.data.npz_files import NpzReader, in_chunks
from mtf_lib.data.readers import generated
from mtf_lib.data.readers.example_files import ExampleFile
from mtf_lib.data.readers.listing import file_identities, paths_of
from mtf_lib.data.readers.sources import PREFIXES
from mtf_lib.data.readers.token_records import holds_token_records
from mtf_lib.data.reading import Notes
from mtf_lib.data.video.clips import ACTIONS, FRAMES, REWARDS, Clips
from mtf_lib.data.video.shapes import generated_clips
from mtf_lib.system import cache, files
from mtf_lib.system.errors import UserError
from mtf_lib.system.extras import import_extra
from mtf_lib.system.progress import log, progress_bar

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".gif")
# Some other formats, such as playlists, would have FFmpeg open further files or addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo"
MAX_FRAMES_IN_A_FILE = 2**22


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def of_arrays(arrays: Mapping[str, Any], name: str) -> Clips:
    """The clips in a dict or an `.npz`: `frames`, and perhaps `actions` and `rewards`."""
    key = find_name(arrays, (FRAMES, "video", "videos", "clips", "x"))
    if key is None:
        raise UserError(f"{name} needs an array '{FRAMES}', and has {list(arrays)}.")
    frames = np.asarray(arrays[key])
    if frames.ndim not in (4, 5) or frames.shape[4:] not in ((), (1,), (3,)) or not frames.size:
        raise UserError(
            f"'{key}' of {name} has the shape {list(frames.shape)}. Clips are [clips, frames, "
            "rows, columns], and may have 1 or 3 colours after that."
        )
    if frames.ndim == 4 and frames.shape[3] in (1, 3):
        raise UserError(f"'{key}' of {name} looks like one clip. Put an axis of clips before it.")
    if frames.dtype.kind not in "iuf" or not 0 <= frames.min() <= frames.max() <= 255:
        raise UserError(
            f"'{key}' of {name} must hold numbers from 0 to 255, or floats from 0 to 1."
        )
    scale = 255 if frames.dtype.kind == "f" and frames.max() <= 1 else 1
    others = {}
    for wanted in ACTIONS, REWARDS:
        if found := find_name(arrays, (wanted, wanted.removesuffix("s"))):
            others[wanted] = np.asarray(arrays[found])
            if others[wanted].shape != frames.shape[:2]:
                raise UserError(f"'{found}' of {name} must be [clips, frames], as '{key}' begins.")
    digest = hashlib.sha256()
    for chunk in (chunk for x in (frames, *others.values()) for chunk in in_chunks(x)):
        digest.update(np.ascontiguousarray(chunk).data)

    def read(number: int, span: slice) -> dict[str, np.ndarray]:
        clip = frames[number, span]
        if clip.dtype != np.uint8:
            clip = np.rint(clip * scale).astype(np.uint8)
        return {FRAMES: clip} | {what: x[number, span] for what, x in others.items()}

    return Clips(name, digest.hexdigest(), np.full(len(frames), frames.shape[1]), read)


def _gif_frames(path: str) -> Iterator[Image.Image]:
    """Of a GIF that gives its frames no durations, some versions of FFmpeg read only the first."""
    try:
        with files.opened(path) as file:
            for frame in ImageSequence.Iterator(Image.open(file, formats=["GIF"])):
                yield frame.convert("RGB")
    except (OSError, ValueError, IndexError, struct.error, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read {path} as video: {files.reason(error)}.") from None


def _video_frames(path: str) -> Iterator[Image.Image]:
    """Each frame of a video file, upright."""
    av = import_extra("av", "video", "Reading a video file")
    settings: dict[str, object] = {"options": {"format_whitelist": _CONTAINERS}}
    if int(av.__version__.partition(".")[0]) < 19:  # Those fail on a title that is not UTF-8.
        settings["metadata_errors"] = "ignore"
    try:
        with (
            files.opened(path) as file,
            av.open(file, "r", **settings) as container,
        ):
            if not container.streams.video:
                raise UserError(f"{path} holds no video.")
            for frame in container.decode(video=0):
                yield frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        raise UserError(f"Cannot read {path} as video: {error.strerror}.") from None
    except files.STORAGE_ERRORS as error:
        raise files.input_error(path, error) from error


def _decoded(path: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Each frame of a file, at `shape`."""
    read = _gif_frames if path.lower().endswith(".gif") else _video_frames
    for number, frame in enumerate(read(path)):
        if number == MAX_FRAMES_IN_A_FILE:
            raise UserError(f"{path} passes the limit of {MAX_FRAMES_IN_A_FILE:,} frames.")
        yield fitted(frame, shape)


def _cached_frames(path: str, frames: Iterator[np.ndarray], shape: tuple[int, ...]) -> Path:
    """The file in the cache that has the bytes of the `frames` of `path`."""

    def write(folder: Path) -> None:
        with open(folder / "frames", "wb") as file:
            file.writelines(frame.tobytes() for frame in frames)

    return cache.cached("video", _digest(1, file_identities([path]), shape), write) / "frames"


def _mapped(cached: Path, shape: tuple[int, ...]) -> np.ndarray:
    """It is mapped anew for each read, since a map keeps its file open."""
    return np.memmap(cached, np.uint8, "r").reshape(-1, *shape)


def _of_video_file(path: str, shape: tuple[int, ...]) -> Clips:
    cached = _cached_frames(path, _decoded(path, shape), shape)
    count = cached.stat().st_size // math.prod(shape)
    if not count:
        raise UserError(f"{path} holds no frame that can be read.")
    identity = _digest(posixpath.basename(path), files.stat(path).length)
    return Clips(
        path, identity, np.array([count]), lambda _, span: {FRAMES: _mapped(cached, shape)[span]}
    )


def _of_example_file(path: str, shape: tuple[int, ...]) -> Clips:
    """Tensor2Tensor's records, one for each frame. A clip lasts while `frame_number` rises."""
    examples = ExampleFile(path)
    columns: dict[str, list[int]] = {"frame_number": [], "action": [], "reward": []}
    for number in range(len(examples)):
        lists = examples.read(number, "frame_number", "image/encoded")
        for name, column in columns.items():
            column += lists.get(name, [])[:1]
    images = (
        decode_image(examples.read(n)["image/encoded"][0], examples.where(n))
        for n in range(len(examples))
    )
    cached = _cached_frames(path, (fitted(image, shape) for image in images), shape)
    bounds = [0, *np.flatnonzero(np.diff(columns["frame_number"]) <= 0) + 1, len(examples)]
    # A record has the reward with which its frame arrived, for the action of the one before.
    others = {ACTIONS: np.array(columns["action"]), REWARDS: np.roll(columns["reward"], -1)}
    others = {name: x for name, x in others.items() if len(x) == len(examples)}

    def read(number: int, span: slice) -> dict[str, np.ndarray]:
        arrays = {FRAMES: _mapped(cached, shape), **others}
        return {name: x[bounds[number] : bounds[number + 1]][span] for name, x in arrays.items()}

    return Clips(path, _digest(posixpath.basename(path), columns), np.diff(bounds), read)


def _open_files(pattern: str, shape: tuple[int, ...], reader: NpzReader) -> Iterator[Clips]:
    paths = paths_of(pattern, Notes())
    others = []
    for path in progress_bar("Opening", iterable=paths, unit=" files", leave=False):
        if path.lower().endswith(".npz"):
            with reader.opened(path) as arrays:
                clips = of_arrays(arrays, path)
            yield clips
        elif path.lower().endswith(SUFFIXES):
            yield _of_video_file(path, shape)
        elif holds_token_records(path):
            yield _of_example_file(path, shape)
        else:
            others.append(path)
    if len(others) == len(paths):
        raise UserError(f"{pattern} holds no .npz and no video ({', '.join(SUFFIXES)}).")
    if others:
        log.warning("Left out %d other file(s), such as %s.", len(others), others[0])


def open_clips(patterns: Sequence[str], split: str, shape: tuple[int, ...]) -> list[Clips]:
    """The clips of all `patterns`, for rows of `shape`: [frames, rows, columns, colors]."""
    if not patterns:
        raise UserError(
            "A model of video needs --data: video files, an .npz, or generated:moving_shapes."
        )
    reader = NpzReader()
    found: list[Clips] = []
    for pattern in patterns:
        if pattern.startswith(generated.PREFIX):
            found.append(generated_clips(pattern, split, shape))
        elif pattern.startswith(PREFIXES):
            raise UserError(f"A model of video cannot read {pattern}. Give it files.")
        else:
            found += _open_files(pattern, shape[1:], reader)
    return found
