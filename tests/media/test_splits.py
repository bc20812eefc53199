"""Each family trains, evaluates and gives outputs alike on one device and on a mesh."""

import numpy as np
import pytest
from PIL import Image

from mtf_lib import Predictor
from mtf_lib.runners.choice import default_runner
from tests.commands import metrics, mtf
from tests.media import tiny

SPLIT = {
    **dict.fromkeys(tiny.SPEECH, "batch:batch,length:other,heads:model,d_ff:model,vocab:model"),
    **dict.fromkeys(tiny.VIDEO, "rows:batch,columns:other,channels:model"),
    **dict.fromkeys(tiny.QUESTIONS, "batch:batch,regions:other,answers:model,heads:model"),
    "nas_seq2_seq": "batch:batch,length:other,heads:model,d_ff:model,vocab:model",
}
UNTIMED = ("loss", "gradient_norm")


def data_and_bindings(name, folder):
    if name in tiny.SPEECH:
        return tiny.write_speech(folder), ""
    if name in tiny.VIDEO:
        return tiny.write_clips(folder), ""
    if name in tiny.QUESTIONS:
        images = folder / "images.npz"
        np.savez(images, image=np.arange(4 * 192).reshape(4, 8, 8, 3) % 256, label=[0, 1, 0, 1])
        small = "image_size=8 ResNet.stage_blocks=[1,1] ResNet.stage_filters=[2,4] batch_size=4"
        result = mtf(
            *("train", f"--model_dir={folder}/resnet", f"--data={images}", "--steps=1"),
            *("--gin_file=models/resnet_small.gin", "--mesh=batch:1"),
            *(f"--gin_param={x}" for x in small.split()),
        )
        assert result.status == 0, result.err
        return tiny.write_questions(folder), f"image_size=8 image_model='{folder}/resnet'"
    (folder / "pairs.tsv").write_text("no\tnie\nyes\ttak\n" * 3)
    return folder / "pairs.tsv", ""


def outputs(name, run, data, *flags):
    folder = run.with_name(f"{run.name} samples")
    more = [f"--output={folder}"] if name in tiny.VIDEO else []
    result = mtf("sample", f"--model_dir={run}", f"--input={data}", *more, *flags)
    assert result.status == 0, result.err
    return (folder / "sheet.png").read_bytes() if more else result.out


@pytest.mark.skipif(default_runner() != "xla", reason="the next test covers the other runner")
@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT)
def test_a_layout_changes_no_result(name, tmp_path):
    data, more = data_and_bindings(name, tmp_path)
    split = "--mesh=batch:2,other:2,model:2", f"--layout={SPLIT[name]}"
    flags = f"--data={data}", f"--eval_data={data}", "--steps=2"
    whole = tiny.train(name, tmp_path / "whole", *flags, more=more)
    parted = tiny.train(name, tmp_path / "split", *flags, *split, more=more)
    for key in UNTIMED:
        ours, theirs = ([x[key] for x in metrics(run)] for run in (parted, whole))
        assert ours == pytest.approx(theirs, rel=2e-3), key
    (figures,) = mtf("eval", f"--model_dir={whole}", "--mesh=batch:1").records
    assert mtf("eval", f"--model_dir={whole}", *split).records == [
        pytest.approx(figures, rel=1e-3, abs=1e-5)
    ]
    if name != "next_frame_glow":  # Its rounding to 256 levels shows the last bit of a float.
        assert outputs(name, whole, data, *split) == outputs(name, whole, data, "--mesh=batch:1")


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT)
def test_it_takes_a_step_in_bfloat16_or_under_the_estimator(name, tmp_path, unoptimized_graphs):
    data, more = data_and_bindings(name, tmp_path)
    more += " activation_dtype='bfloat16'" * (default_runner() == "xla")
    flags = f"--data={data}", "--steps=1", "--mesh=batch:2"
    run = tiny.train(name, tmp_path / "run", *flags, more=more)
    assert metrics(run)[0]["gradient_norm"] > 0


@pytest.mark.slow
def test_a_model_without_actions_draws_several_futures_of_a_video_file(tmp_path):
    frames = [Image.new("L", (8, 8), 50 * n) for n in range(4)]
    frames[0].save(film := tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    more = "num_actions=0 reward_classes=0"
    run = tiny.train("next_frame_basic_stochastic", tmp_path / "run", f"--data={film}", more=more)
    result = mtf(
        "sample", f"--model_dir={run}", f"--input={film}", "--num_images=3", "--mesh=batch:1"
    )
    drawn = [Image.open(path) for path in result.out.splitlines()]
    assert [x.n_frames for x in drawn] == [4] * 3
    for x in drawn:
        x.seek(3)
    assert len({x.convert("L").tobytes() for x in drawn}) == 3


@pytest.mark.slow
def test_a_new_run_from_a_model_of_questions_takes_new_answers(tmp_path):
    data, more = data_and_bindings("vqa_attention_baseline", tmp_path)
    first = tiny.train("vqa_attention_baseline", tmp_path / "first", f"--data={data}", more=more)
    data.write_text(data.read_text().replace("dark", "pale"))
    run = f"--model_dir={tmp_path}/new"
    result = mtf(
        "train", run, f"--init_from={first}", f"--data={data}", "--steps=1", "--mesh=batch:1"
    )
    assert result.status == 0, result.err
    assert "'pale'" in (tmp_path / "new/config.gin").read_text()
    assert "cannot be exported" in mtf("export", run, f"--output={tmp_path}/out").err


@pytest.mark.slow
def test_a_predictor_of_speech_takes_settings_of_decoding(tmp_path):
    data = tiny.write_speech(tmp_path)
    run = tiny.train("transformer_librispeech", tmp_path / "run", f"--data={data}", "--steps=1")
    with Predictor(run, mesh="batch:1", max_new_tokens=2) as predictor:
        short = predictor(tmp_path / "0.wav")
        (longer,) = predictor([tiny.tone(0.2)], max_new_tokens=5)
    assert len(short) <= 2 < len(longer)
