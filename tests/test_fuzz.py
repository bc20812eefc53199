"""Seeded damage to a good input of a reader gives a result or a `UserError`, and nothing else."""

import io
import json
import random

import numpy as np
import pytest
from PIL import Image

from mtf_lib import UserError
from mtf_lib.data.arrays import npz_rows
from mtf_lib.data.examples.questions import read_questions
from mtf_lib.data.features import Feature
from mtf_lib.data.images.sources import open_images
from mtf_lib.data.readers.formats import conversations_in, prompts_in
from mtf_lib.data.readers.generated import generated_records
from mtf_lib.data.reading import Reading
from mtf_lib.data.sound.sources import read_utterances
from mtf_lib.data.video.sources import open_clips
from mtf_lib.data.vocabulary.subwords import SubwordVocabulary
from mtf_lib.data.vocabulary.words import WordVocabulary
from mtf_lib.exchange.mesh_tensorflow.operative_config import read_bindings
from mtf_lib.serving.tool_calls import CallForm, CallReader
from mtf_lib.tools.sweep.space import read_space
from tests.commands import ROOT, slow
from tests.media.test_files import write_records
from tests.media.tiny import tone

optuna = pytest.importorskip("optuna")
soundfile = pytest.importorskip("soundfile")

PIECES = [
    b"\0",
    b"\xff",
    b"\n",
    b"\r",
    b"\t",
    b'"',
    b"'",
    b"\\",
    b",",
    b";",
    b"|",
    b"..",
    b"-",
    b"=",
]
PIECES += [
    b"[",
    b"]",
    b"{",
    b"}",
    b"(",
    b"@",
    b"#",
    b"null",
    b"1e999",
    b"nan",
    b"9" * 30,
    "²".encode(),
]
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 1}]


def damaged(content, draws):
    """With one to three bytes or runs replaced, dropped, repeated or put in."""
    for _ in range(draws.randint(1, 3)):
        start = draws.randint(0, len(content))
        end = start + draws.choice([0, 1, 1, 4, 40])
        new = draws.choice([b"", draws.randbytes(1), draws.choice(PIECES), content[start:end] * 2])
        content = content[:start] + new + content[end:]
    return content


def saved(write):
    write(content := io.BytesIO())
    return content.getvalue()


PNG = saved(lambda x: Image.new("L", (4, 4)).save(x, "PNG"))


def records(*examples):
    def content(folder):
        write_records(folder / "good", examples)
        return (folder / "good").read_bytes()

    return content


def vocabulary(kind):
    return lambda path: (x := kind(path.read_bytes())).decode(x.encode("a b_\\"))


def transcripts(path):
    return [x.recording.read() for x in read_utterances([str(path)], Reading())]


def clips(path):
    return [x.read(0, slice(None)) for x in open_clips([str(path)], "train", (1, 4, 4, 1))]


def tool_calls(path):
    reader = CallReader(CallForm(), ["f"])
    return [reader.add(x) for x in path.read_text("latin-1")], reader.finish()


def arrays(name, size):
    return lambda path: npz_rows([str(path)], [Feature(name, (("x", size),), "float32")])


# By the name of a file: its good content, or what gives that in a folder, and its reader.
READERS = {
    "a.subwords": (
        (ROOT / "tests/exchange/tensor2tensor/vocab.subwords").read_bytes(),
        vocabulary(SubwordVocabulary),
    ),
    "a.tokens": (b"<pad>\n<EOS>\nUNK\na\n", vocabulary(WordVocabulary)),
    "a.csv": (b'id;input\r\n1;"a ""b"""\r\n2;c\r\n', lambda x: list(prompts_in(str(x), Reading()))),
    "a.tsv": (b'a\t"b\nc\td"\n', lambda x: list(prompts_in(str(x), Reading()))),
    "chat.jsonl": (
        json.dumps({"messages": CHAT}).encode(),
        lambda x: list(conversations_in(str(x))),
    ),
    "chat.csv": (f'messages\n"{CHAT}"\n'.encode(), lambda x: list(conversations_in(str(x)))),
    "speech.csv": (b"audio,text\ngood.wav,a\n", transcripts),
    "speech.jsonl": (b'{"audio": {"path": "good.wav"}, "text": "a"}', transcripts),
    "speech.tfrecord": (records({"waveforms": [0.5] * 4, "targets": [99, 1]}), transcripts),
    "questions.jsonl": (
        b'{"image": "good.wav", "question": "a", "answers": [{"answer": "b"}, "c"]}',
        lambda x: read_questions([str(x)], Reading(), answered=True),
    ),
    "video.tfrecord": (
        records({"frame_number": [0], "action": [1], "image/encoded": [PNG]}),
        clips,
    ),
    "video.npz": (saved(lambda x: np.savez(x, frames=np.zeros((1, 1, 2, 2), np.uint8))), clips),
    "video.gif": (saved(lambda x: Image.new("L", (4, 4)).save(x, "GIF")), clips),
    "image.tfrecord": (
        records({"image/encoded": [PNG], "image/class/label": [1]}),
        lambda x: open_images([str(x)], "train")[0].read(0),
    ),
    "series.tfrecord": (records({"inputs": [0.5, 1.5]}), arrays("inputs", 2)),
    "genes.tfrecord": (records({"inputs": [5, 1], "targets": [1.0]}), arrays("bases", 4)),
    "operative_config.gin": (
        b"import a.b\nx = 1\ns/A.b = [@c(), %x, {'k': 2.5}]\n",
        lambda x: read_bindings(str(x)),
    ),
    "range": (b"rate=log:1e-4..0.5", lambda x: read_space(optuna, [x.read_text("latin-1")])),
    "choices": (b"kind='a'|@B()|3", lambda x: read_space(optuna, [x.read_text("latin-1")])),
    "generated": (
        b"copy@validation#3-12",
        lambda x: generated_records(f"generated:{x.read_text('latin-1')}", "train"),
    ),
    "reply": (b'a<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>', tool_calls),
}


@pytest.mark.parametrize("count", [20, slow(1000)])
@pytest.mark.parametrize("name", READERS)
def test_damage_is_read_or_refused(name, count, tmp_path):
    content, read = READERS[name]
    content = content(tmp_path) if callable(content) else content
    soundfile.write(tmp_path / "good.wav", tone(0.01), 16_000)
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name)
    draws, faults = random.Random(0), {}
    for number in range(count):
        # A new name, since some readers keep what they have decoded.
        (path := tmp_path / f"{number}{name}").write_bytes(changed := damaged(content, draws))
        try:
            read(path)
        except UserError:
            continue
        except Exception as error:
            faults.setdefault(f"{type(error).__name__}: {error}"[:50], changed[:200])
    assert not faults, "\n".join(f"{kind} from {x}" for kind, x in faults.items())
