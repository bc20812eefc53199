"""Whisper against `transformers`. These need the extra [peers] and the program espeak-ng."""

import shutil
import subprocess

import numpy as np
import pytest

from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.checkpoint.reading import candidates
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.sound.recordings import as_recording
from mtf_lib.data.sound.spectra import LogMel
from mtf_lib.jobs.restoring import restore_first
from tests.exchange.runs import succeed
from tests.meshes import build, make_runner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng"),
]
NAME = "openai/whisper-tiny"
MESH = "batch:2,model:2"
SENTENCES = [
    ("en-us", "The train leaves at seven in the morning."),
    ("en-us", "Please put the green book on the table."),
    ("en-gb", "How many people live in this city?"),
    ("de", "Guten Morgen, wie geht es Ihnen heute?"),
]


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spoken")
    for number, (voice, text) in enumerate(SENTENCES):
        command = "espeak-ng", "-v", voice, "-s", "140", "-w", folder / f"{number}.wav", text
        subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper") / "run"
    succeed("import", f"--from={NAME}", f"--model_dir={folder}")
    return folder


def sounds(folder):
    return [as_recording(path, "").read() for path in sorted(folder.glob("*.wav"))]


def theirs(name, folder):
    """Their model, their features of a folder's sounds, and their greedy transcripts."""
    pytest.importorskip("torch").set_grad_enabled(False)
    transformers = pytest.importorskip("transformers")
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    features = processor(sounds(folder), sampling_rate=16_000, return_tensors="pt").input_features
    ids = model.generate(features, max_new_tokens=40)
    return model, features, [x.strip() for x in processor.batch_decode(ids, True)]


def transcripts(run, folder, mesh):
    flags = f"--input={folder}", f"--mesh={mesh}", "--max_new_tokens=40"
    return succeed("sample", f"--model_dir={run}", *flags).out.splitlines()


def test_features_logits_and_transcripts_are_theirs_on_a_mesh(run, spoken):
    model, features, texts = theirs(NAME, spoken)
    frames = np.float32([LogMel(3000, 80)(x) for x in sounds(spoken)])
    print("features", difference := np.abs(frames[..., 0] - features.numpy().swapaxes(1, 2)).max())
    assert difference < 1e-3
    assert transcripts(run, spoken, MESH) == texts
    assert "on the table" in texts[1]

    config, runner = Configuration(base=str(run)), make_runner(MESH)
    vocabulary = config.vocabulary()
    ours = config.any_model(vocabulary)
    languages = model.detect_language(features).tolist()
    ids = np.int32(
        [
            [vocabulary.start_id, language, *ours.prompt_ids, *vocabulary.encode(f" {text}")[:6]]
            for language, (_, text) in zip(languages, SENTENCES, strict=True)
        ]
    )
    text = {"inputs": ids, "segment": np.ones_like(ids), "position": np.indices(ids.shape)[1]}
    inputs = {name: ("batch,length", np.int32(x)) for name, x in text.items()}
    inputs["sound"] = "batch,length,_bands,_orders", frames
    inputs["frame_count"] = "batch", np.full(4, 3000, np.int32)
    step = build(lambda **x: ours.target_logits(x, None)[0].value, inputs, runner.placement)
    restore_first(runner, candidates(str(run)), step.variables, vocabulary)
    found = runner.run(step, step_inputs(named_arrays(inputs)))["y"][..., : vocabulary.size]
    expected = model(features, decoder_input_ids=features.new_tensor(ids).long()).logits.numpy()
    print("logits", difference := np.abs(found - expected).max())
    assert difference < 1e-3


def test_a_tuned_model_is_exported_and_imported_again(run, spoken, tmp_path):
    table = tmp_path / "table.tsv"
    table.write_text("".join(f"{spoken}/{n}.wav\tWords {n}.\n" for n in range(4)))
    tuned, folder = tmp_path / "tuned", tmp_path / "exported"
    settings = "batch_size=1", "sequence_length=16", "learning_rate=0.0003", "Whisper.language='en'"
    succeed(
        *("train", f"--model_dir={tuned}", f"--init_from={run}", f"--data={table}", "--steps=3"),
        *("--mesh=batch:1", *(f"--gin_param={x}" for x in settings)),
    )
    succeed("export", f"--model_dir={tuned}", f"--output={folder}")
    succeed("import", f"--from={folder}", f"--model_dir={tmp_path}/again")
    texts = theirs(folder, spoken)[2]
    assert transcripts(tuned, spoken, "batch:1") == texts
    assert transcripts(tmp_path / "again", spoken, "batch:1") == texts
