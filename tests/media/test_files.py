"""Sound, video, their tables and Tensor2Tensor's records of them, as people save them."""

import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from mtf_lib import UserError, parts
from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.arrays import npz_rows
from mtf_lib.data.examples.questions import read_questions
from mtf_lib.data.features import Feature
from mtf_lib.data.reading import Reading
from mtf_lib.data.sound.recordings import as_recording
from mtf_lib.data.sound.sources import read_utterances
from mtf_lib.data.video.sources import open_clips
from mtf_lib.jobs.evaluation.text_metrics import compare_transcripts
from tests.media.tiny import tone

soundfile = pytest.importorskip("soundfile")
av = pytest.importorskip("av")

SHADES = [0, 60, 120, 180, 240]
SHAPE = (2, 8, 8, 1)


def write_records(path, examples):
    def as_feature(values):
        kind = {"i": "int64", "f": "float", "S": "bytes"}[np.array(values).dtype.kind]
        return tf.train.Feature(**{f"{kind}_list": {"value": list(values)}})

    with tf.io.TFRecordWriter(str(path)) as writer:
        for lists in examples:
            features = {"feature": {name: as_feature(x) for name, x in lists.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())
    return str(path)


def write_video(path, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=32, height=16)
        for shade in SHADES:
            frame = av.VideoFrame.from_image(Image.new("RGB", (32, 16), (shade,) * 3))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def heard(path, **reading):
    return [(x.recording.size, x.text) for x in read_utterances([str(path)], Reading(**reading))]


@pytest.fixture
def sounds(tmp_path):
    (tmp_path / "in side").mkdir()
    for name, seconds in ("a.wav", 0.1), ("in side/b.wav", 0.2):
        soundfile.write(tmp_path / name, tone(seconds), 16_000)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 8000, "ULAW", 0.02),
        ("a.WAV", 44_100, "PCM_24", 0.002),
        ("a.flac", 22_050, "PCM_16", 0.002),
        ("a.ogg", 48_000, "VORBIS", 0.02),
        ("a.mp3", 44_100, "MPEG_LAYER_III", 0.02),
    ],
)
def test_sound_of_any_rate_becomes_one_channel_at_16_khz(name, rate, subtype, tolerance, tmp_path):
    channels = tone(0.5, rate=rate)[:, None] * [1.5, 0.5]
    soundfile.write(tmp_path / name, channels, rate, subtype)
    recording = as_recording(tmp_path / name, "")
    assert recording.size == len(recording.read()) == 8000
    np.testing.assert_allclose(recording.read()[400:-400], tone(0.5)[400:-400], atol=tolerance)


@pytest.mark.parametrize("is_loud_first", [True, False])
def test_an_mp3_that_hides_its_length_is_counted_or_refused(is_loud_first, tmp_path):
    halves = [np.random.default_rng(0).normal(0, 0.2, 32_000), np.zeros(32_000)]
    samples = np.concatenate(halves if is_loud_first else halves[::-1])
    soundfile.write(
        path := tmp_path / "a.mp3", samples, 16_000, bitrate_mode="VARIABLE", compression_level=0.1
    )
    content = path.read_bytes()
    path.write_bytes(content[content.index(content[:2], 4) :])  # Without its first frame.
    if is_loud_first:
        with pytest.raises(UserError, match="does not say how long"):
            as_recording(path, "")
    else:
        assert as_recording(path, "").size == pytest.approx(64_000, rel=0.05)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", '\ufeffPath,Text\r\na.wav,"No, thanks"\r\n\r\nin side\\b.wav,12\r\n'),
        ("t.csv", "Speaker;Sentence;File\n1;No, thanks;a.wav\n2;12;in side/b.wav\n"),
        ("t.tsv", "a.wav\tNo, thanks\nin side/b.wav\t12\n"),
        (
            "metadata.jsonl",
            '{"file_name": "a.wav", "text": "No, thanks"}\n'
            '{"file_name": "in side/b.wav", "text": 12}\n',
        ),
    ],
)
def test_tables_of_transcripts_read_alike(name, text, sounds):
    (sounds / name).write_bytes(text.encode())
    assert heard(sounds / name) == heard(sounds) == [(1600, "No, thanks"), (3200, "12")]


def test_sound_inside_parquet_and_records(sounds):
    row = {"audio": {"bytes": (sounds / "a.wav").read_bytes(), "path": "x.wav"}, "text": "é"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), sounds / "t.parquet")
    example = {"waveforms": tone(0.1), "targets": [197, 171, 1]}
    records = write_records(sounds / "librispeech-train-00000-of-00001", [example])
    assert heard(sounds / "t.parquet") == heard(records) == [(1600, "é")]


def test_sound_inside_parquet_is_not_held_in_memory(tmp_path):
    waves = np.random.RandomState(0).uniform(-1, 1, (50, 16_000)).astype(np.float32)
    rows = []
    for wave in waves:
        soundfile.write(file := io.BytesIO(), wave, 16_000, "FLOAT", format="WAV")
        rows.append({"audio": file.getvalue(), "text": "noise"})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    heard(tmp_path / "t.parquet")  # So that no import is counted.

    tracemalloc.start()
    utterances = read_utterances([str(tmp_path / "t.parquet")], Reading())
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < waves.nbytes / 10
    np.testing.assert_array_equal([x.recording.read() for x in utterances], waves)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,text\na.wav,x\nc.wav,y\n", r"line 3: .*c\.wav does not exist"),
        ("clip,who,words\na.wav,1,x\n", r"line 1: expected a header with the columns \['audio'"),
        ("path,text\n", "holds no recording"),
        ("path,text\n,x\n", "line 2: 'path' must name a file"),
        ("path,text\nt.csv,x\n", r"Cannot read .*t\.csv as sound"),
    ],
)
def test_a_bad_row_is_named(text, message, sounds):
    (sounds / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        heard(sounds / "t.csv")


def test_the_word_error_rate_counts_edits_but_not_case_or_punctuation():
    found = compare_transcripts(["It's a big, red cat.", ""], ["its the big cat", "no"])
    assert found["word_error_rate"] == 3 / 5


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.MKV", "ffv1"), ("a.gif", "")])
def test_a_video_file_gives_its_frames_in_order(name, codec, tmp_path):
    if codec:
        write_video(tmp_path / name, codec)
    else:
        first, *rest = (Image.new("L", (32, 16), shade) for shade in SHADES)
        first.save(tmp_path / name, save_all=True, append_images=rest)
    (clips,) = open_clips([str(tmp_path)], "train", SHAPE)
    frames = clips.read(0, slice(None))["frames"]
    assert frames.shape == (5, 8, 8, 1)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), SHADES, atol=3)


def test_what_is_no_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_text("no video")
    np.savez(tmp_path / "b.npz", frames=np.zeros((4, 8, 8, 3)))
    for name, message in (
        ("a.mp4", "Cannot read .*a.mp4 as video"),
        ("b.npz", "looks like one clip"),
    ):
        with pytest.raises(UserError, match=message):
            open_clips([str(tmp_path / name)], "train", SHAPE)


def test_records_of_frames_become_clips_whose_rewards_follow_their_actions(tmp_path):
    def record(place, number):
        Image.new("L", (8, 8), SHADES[place]).save(png := io.BytesIO(), "PNG")
        lists = {"frame_number": [number], "action": [place], "reward": [place + 10]}
        return lists | {"image/encoded": [png.getvalue()]}

    path = write_records(tmp_path / "pong.tfrecord", map(record, range(5), [0, 1, 2, 0, 1]))
    (clips,) = open_clips([path], "train", SHAPE)
    assert clips.lengths.tolist() == [3, 2]
    second = clips.read(1, slice(None))
    assert second["frames"][:, 0, 0, 0].tolist() == SHADES[3:]
    assert (second["actions"][0], second["rewards"][0]) == (3, 14)


def test_records_of_genes_and_of_time_series_become_arrays(tmp_path):
    # After the two reserved ids come A, AA, AAA and AAAA. The last is TTTT.
    gene = {"inputs": [5, 6, 8, 781] * 8 + [1], "targets": [3.0], "targets_mask": [1.0]}
    features = parts.GeneExpression(num_bins=1).example_format.arrays
    (example,) = npz_rows([write_records(tmp_path / "genes.tfrecord", [gene])], features).examples(
        0
    )
    assert "".join("ACGTN"[n] for n in example["bases"]) == "AAAAAAACAAANTTTT" * 8
    assert example["counts"].tolist() == [[3]]

    path = write_records(tmp_path / "series.tfrecord", [{"inputs": np.arange(6.0)}])
    (example,) = npz_rows([path], [Feature("inputs", (("t", 3), ("x", 2)), "float32")]).examples(0)
    assert example["inputs"].tolist() == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(UserError, match=r"record 1: 'inputs' has 6 numbers.*\[4\]"):
        npz_rows([path], [Feature("inputs", (("t", 4),), "float32")])


def test_answers_may_be_one_a_list_or_vqas_dicts(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    forms = ["Red | dark  red", ["red", "Dark red"], [{"answer": "red"}, {"answer": "dark red"}]]
    rows = [{"image": "a.png", "question": "Hue?", "answers": x} for x in forms]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    questions = read_questions([str(tmp_path / "q.jsonl")], Reading(), answered=True)
    assert [x.answers for x in questions] == [["red", "dark red"]] * 3


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    write_video(path := tmp_path / "a.mp4", "mpeg4")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9vf"))
    (clips,) = open_clips([str(path)], "train", SHAPE)
    assert clips.lengths == [len(SHADES)]
