"""Past each limit of docs/reference/formats.md, a command ends at once with a message."""

import gzip
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import gin
import pytest

from mtf_lib.config import parsing
from mtf_lib.data.images import sources as image_sources
from mtf_lib.data.readers.example_files import ExampleFile
from mtf_lib.data.readers.json_records import MAX_JSON_DEPTH, json_records
from mtf_lib.data.readers.listing import MAX_FOLDER_DEPTH, paths_of
from mtf_lib.data.sound.recordings import as_recording
from mtf_lib.exchange import settings as foreign
from mtf_lib.exchange.mesh_tensorflow.operative_config import read_bindings
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError
from tests.commands import ROOT, mtf

MOST_BYTES, MOST_SECONDS = 3 * 2**30, 30


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def endless(path, start, repeated, size):
    """Gzip members may be joined, so gigabytes take no time to write."""
    block = gzip.compress((repeated * (2**20 // len(repeated))).encode())
    return written(path, gzip.compress(start.encode()) + block * (size // 2**20))


def nested_folders(folder, depth):
    deepest = folder.joinpath(*["d"] * depth)
    deepest.mkdir(parents=True)
    written(deepest / "a.txt", "a")
    return folder


def linked_folder(folder):
    folder.mkdir()
    for name in "ab":
        (folder / name).symlink_to(folder)
    return folder


def including(folder, depth, times):
    for n in range(depth):
        written(folder / f"{n}.gin", f"include '{n + 1}.gin'\n" * times)
    written(folder / f"{depth}.gin", "")
    return folder / "0.gin"


def macros(folder, depth, times):
    lines = (f"m{n} = [{f'%m{n + 1}, ' * times}]\n" for n in range(depth))
    return written(folder / "a.gin", f"Data.train = %m0\n{''.join(lines)}m{depth} = 'a'")


def png_of(side):
    def chunk(content):
        size, checksum = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", size) + content + struct.pack(">I", checksum)

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(99)))


def refusal(*arguments):
    result = mtf(*arguments)
    assert (result.status, result.out) == (2, "")
    return result.err


def data(path):
    return refusal("prepare", f"--data={path}", f"--output={path}-shards")


def train(folder, *arguments):
    return refusal("train", f"--model_dir={folder}/run", *arguments)


def gin_file(path):
    return train(path.parent, f"--gin_file={path}")


def sample(folder, argument):
    return refusal("sample", f"--model_dir={folder}", argument)


def refused(read):
    with pytest.raises(UserError) as caught:
        read()
    return str(caught.value)


def wav_of(seconds):
    """The header and the size of a file with one byte for each of 8,000 samples a second."""
    size = seconds * 8000
    form = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, 8000, 8000, 1, 8)
    return b"RIFF" + struct.pack("<I", size + 36) + form + b"data" + struct.pack("<I", size), size


def sparse(path, header, size):
    os.truncate(written(path, header), len(header) + size)
    return str(path)


def policy(folder, binding):
    model = "--gin_file=models/feed_forward_categorical_policy.gin"
    return train(folder, model, "--environment=CartPole-v1", f"--gin_param={binding}")


def image(path):
    return refused(lambda: image_sources.open_images([str(path)], "train")[0].read(0))


# Each is given a folder, and how many characters an endless file is to have.
CASES = {
    "line": (
        lambda x, size: data(endless(x / "a.jsonl.gz", '{"text": "', "a", size)),
        "line 1: longer than the limit",
    ),
    "row": (
        lambda x, size: data(endless(x / "a.tsv.gz", "a\tb\n", "\t", size)),
        "line 2: longer than the limit",
    ),
    "open quote": (
        lambda x, size: data(endless(x / "a.csv.gz", 'a,b\n"c', "d" * 60 + ",e\n", size)),
        "line 2: a quote is still open",
    ),
    "json array": (
        lambda x, size: data(endless(x / "a.json.gz", "[", '{"text": "a"},\n', size)),
        "longer than the limit",
    ),
    "json depth": (
        lambda x, _: data(written(x / "a.jsonl", '{"a":' * 10**5)),
        "line 1: this JSON is nested too deeply",
    ),
    "folder depth": (
        lambda x, _: data(nested_folders(x / "a", MAX_FOLDER_DEPTH + 1)),
        "limit of 64 folders",
    ),
    "links": (lambda x, _: data(linked_folder(x / "a")), "are the same folder"),
    "links in a glob": (
        lambda x, _: data(linked_folder(x / "a") / "**/*.txt"),
        "are the same folder",
    ),
    "gin size": (
        lambda x, size: gin_file(endless(x / "a.gin.gz", "", "d_model = 1\n", size)),
        "longer than the limit",
    ),
    "gin depth": (
        lambda x, _: gin_file(written(x / "a.gin", "\nd_model = " + "[" * 10**5)),
        "line 2: this value is nested too deeply",
    ),
    "include depth": (lambda x, _: gin_file(including(x, 33, 1)), "over 32 deep"),
    "includes": (lambda x, _: gin_file(including(x, 30, 10)), "limit of 1,000 files"),
    "hidden include": (
        lambda x, _: gin_file(written(x / "a.gin", f"include r'{including(x, 30, 10)}'")),
        "line 1: write include 'FILE'",
    ),
    "macros": (lambda x, _: gin_file(macros(x, 20, 10)), "limit of 65,536 macros"),
    "macro depth": (lambda x, _: gin_file(macros(x, 99, 1)), "32 in a chain"),
    "mesh": (lambda x, _: train(x, "--mesh=batch:99999,model:99999"), "the limit is 65536"),
    "axes": (
        lambda x, _: train(x, "--mesh=" + ",".join(f"x{n}:1" for n in range(17))),
        "at most 16 axes",
    ),
    "virtual devices": (lambda x, _: train(x, "--mesh=batch:65536"), "65536 devices"),
    "sequence_length": (
        lambda x, _: train(x, f"--gin_param=sequence_length={10**12}"),
        "from 1 to 16777216",
    ),
    "batch_size": (lambda x, _: train(x, f"--gin_param=batch_size={10**9}"), "batch_size must"),
    "max_new_tokens": (lambda x, _: sample(x, f"--max_new_tokens={10**12}"), "to 1048576"),
    "beam_size": (lambda x, _: sample(x, f"--beam_size={10**9}"), "to 1024"),
    "recording": (
        lambda x, _: refused(lambda: as_recording(sparse(x / "a.wav", *wav_of(5 * 3600)), "")),
        "limit of 4 hours",
    ),
    "record": (
        lambda x, _: refused(
            lambda: ExampleFile(sparse(x / "a", struct.pack("<Q4x", 2**31), 2**31 + 4))
        ),
        "record over the limit",
    ),
    "frames": (
        lambda x, _: train(
            x, "--gin_file=models/next_frame_sv2p.gin", "--gin_param=output_frames=9999"
        ),
        "to 1024",
    ),
    "rollout": (lambda x, _: policy(x, f"PPO.rollout={2**21}"), "to 1048576"),
    "episode": (lambda x, _: policy(x, f"Environment.max_steps={10**8}"), "to 10000000"),
    "upstream's macros": (
        lambda x, _: refused(lambda: read_bindings(str(macros(x, 20, 10)))),
        "limit of 65,536 macros",
    ),
    "foreign settings": (
        lambda x, size: refused(
            lambda: foreign.read_json_object(str(endless(x / "a.json.gz", '{"a": "', "a", size)))
        ),
        "longer than the limit",
    ),
    "pixels": (lambda x, _: image(written(x / "a.png", png_of(10**5))), "exceeds limit"),
    "image file": (
        lambda x, size: image(endless(x / "a.png.gz", "", "a", size)),
        "larger than the limit",
    ),
}


def check(name, folder, size):
    attempt, message = CASES[name]
    assert message in attempt(folder, size)


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_is_a_message(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 2**20)
    monkeypatch.setattr(parsing, "MAX_CHARACTERS", 2**20)
    monkeypatch.setattr(foreign, "MAX_CHARACTERS", 2**20)
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 2**20)
    check(name, tmp_path, 2**21)


def test_a_limit_itself_is_accepted(tmp_path):
    assert len(paths_of(str(nested_folders(tmp_path / "a", MAX_FOLDER_DEPTH)))) == 1
    deepest = '{"b": [], "a":' + '{"a":' * (MAX_JSON_DEPTH - 1) + "1" + "}" * MAX_JSON_DEPTH
    assert (
        len(list(json_records(str(written(tmp_path / "a.jsonl", deepest)), text_files.UTF_8))) == 1
    )
    with pytest.raises(UserError, match="nested too deeply"):
        list(
            json_records(
                str(written(tmp_path / "a.jsonl", f'{{"a": {deepest}}}')), text_files.UTF_8
            )
        )
    parsing.parse_file(str(including(tmp_path, parsing.MAX_INCLUDE_DEPTH, 1)))
    parsing.parse_binding(f"a = {'[' * parsing.MAX_VALUE_DEPTH}{']' * parsing.MAX_VALUE_DEPTH}")
    gin.clear_config()


def test_running_out_of_memory_is_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr("mtf_lib.cli.prepare.run", lambda _: bytearray(2**62))
    assert "does not fit in memory" in data(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_each_refusal_stays_within_caps_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == len(CASES)


def refuse_under_caps(folder):
    """At the real limits, with files of 4 GiB. Prints what each case takes."""
    train(folder, "--mesh=?")  # Imports what the cases need.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    for number, name in enumerate(CASES):
        (own := folder / str(number)).mkdir()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        start = time.process_time()
        check(name, own, 2**32)
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
        seconds = round(time.process_time() - start, 2)
        print(json.dumps({"case": name, "cpu_seconds": seconds, "peak_mib": peak}), flush=True)


if __name__ == "__main__":
    refuse_under_caps(Path(sys.argv[1]))
