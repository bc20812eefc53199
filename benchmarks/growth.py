"""The time and the memory that each kind of input takes, at a usual size and at ten times that.

Time is the CPU's, and the least of three tries. Memory is the peak of what Python and NumPy hold.
"""

import json
import os
import random
import string
import tempfile
import time
import tracemalloc
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image
from tabulate import tabulate

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.arrays import npz_rows
from mtf_lib.data.examples.questions import read_questions
from mtf_lib.data.features import Feature
from mtf_lib.data.readers.formats import conversations_in, prompts_in
from mtf_lib.data.reading import Reading
from mtf_lib.data.sound.sources import read_utterances
from mtf_lib.data.video.sources import open_clips
from mtf_lib.data.vocabulary.subword_training import train_subwords
from mtf_lib.jobs.evaluation.sari import sari
from mtf_lib.serving.tool_calls import CallForm, CallReader
from mtf_lib.tools.sweep.page import sweep_page
from mtf_lib.tools.sweep.search import Goal
from mtf_lib.tools.sweep.trials import COMPLETE, Trial

_DRAWS = random.Random(0)
_WORDS = ["".join(_DRAWS.choices(string.ascii_lowercase, k=6)) for _ in range(300)]
_TURNS = [{"role": "user", "content": "a" * 50}, {"role": "assistant", "content": "b" * 50}]


def words(count):
    return _DRAWS.choices(_WORDS, k=count)


def written(name, text):
    Path(name).write_text(text)
    return name


def conversations(count):
    path = written("a.jsonl", f"{json.dumps({'messages': _TURNS})}\n" * count)
    return lambda: sum(1 for _ in conversations_in(path))


def messages(count):
    path = written("a.jsonl", json.dumps({"messages": _TURNS * (count // 2)}))
    return lambda: list(conversations_in(path))


def table_rows(count):
    path = written("a.csv", "id,input\n" + '1,"a ""b"""\n' * count)
    return lambda: sum(1 for _ in prompts_in(path, Reading()))


def subword_training(count):
    lines = [" ".join(words(20)) for _ in range(count)]
    return lambda: train_subwords(lines, 300)


def unbroken_text(count):
    vocabulary, text = train_subwords(_WORDS, 300), "".join(words(count // 6))
    return lambda: vocabulary.decode(vocabulary.encode(text))


def _speech(seconds, rows):
    soundfile.write("a.wav", np.sin(np.arange(seconds * 44_100) / 9), 44_100)
    return [written("a.csv", "audio,text\n" + "a.wav,a\n" * rows)]


def recordings(count):
    paths = _speech(1, count)
    return lambda: read_utterances(paths, Reading())


def one_recording(seconds):
    paths = _speech(seconds, 1)
    return lambda: read_utterances(paths, Reading())[0].recording.read()


def video_file(frames):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=64)
        for number in range(frames):
            picture = Image.new("RGB", (64, 64), (number % 256,) * 3)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return lambda: open_clips(["a.mp4"], "train", (4, 32, 32, 3))


def clips(count):
    np.savez("a.npz", frames=np.zeros((count, 8, 32, 32, 3), np.uint8))
    return lambda: open_clips(["a.npz"], "train", (4, 32, 32, 3))


def questions(count):
    Image.new("L", (4, 4)).save("a.png")
    path = written("a.csv", "image,question,answers\n" + "a.png,what?,a|b\n" * count)
    return lambda: read_questions([path], Reading(), answered=True)


def records(count):
    features = {"feature": {"inputs": {"float_list": {"value": [0.5] * 100}}}}
    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        for _ in range(count):
            writer.write(tf.train.Example(features=features).SerializeToString())
    return lambda: npz_rows(["a.tfrecord"], [Feature("inputs", (("x", 100),), "float32")])


def tool_call(count):
    call = {"name": "f", "arguments": {"x": "a" * count}}
    reply = f"<tool_call>{json.dumps(call)}</tool_call>"

    def read():
        reader = CallReader(CallForm(), ["f"])
        for start in range(0, len(reply), 4):
            reader.add(reply[start : start + 4])
        reader.finish()

    return read


def simplified_text(count):
    texts = [words(count) for _ in range(3)]
    return lambda: sari(*texts)


def sweep_trials(count):
    curve = [[step, 1 / step] for step in range(1, 21)]
    trials = [Trial(n, {"rate": n}, state=COMPLETE, curve=curve) for n in range(count)]
    return lambda: sweep_page(trials, Goal("loss", False))


# Each prepares an input of a size in the current folder, and gives the work to measure.
USUAL_SIZES = {
    conversations: 2000,
    messages: 1000,
    table_rows: 5000,
    subword_training: 2000,
    unbroken_text: 20_000,
    recordings: 200,
    one_recording: 60,
    video_file: 100,
    clips: 200,
    questions: 1000,
    records: 500,
    tool_call: 10_000,
    simplified_text: 2000,
    sweep_trials: 100,
}


def measured(work):
    """Its seconds and its bytes. Each try has an empty cache."""
    times = []
    for is_traced in False, False, False, True:
        os.environ["MTF_CACHE_DIR"] = tempfile.mkdtemp(dir=os.getcwd())
        if is_traced:
            tracemalloc.start()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(times), peak


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for prepare, size in USUAL_SIZES.items():
            usual, large = (np.array(measured(prepare(x))) for x in (size, 10 * size))
            rows.append([prepare.__name__, size, usual[0], usual[1] / 1e6, *large / usual])
    print(tabulate(rows, ["Input", "Size", "Seconds", "MB", "x time", "x memory"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
