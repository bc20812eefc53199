"""Each page's commands are run in its order, on small files and with small sizes."""

import gzip
import io
import json
import shutil

import pytest

from mtf_lib.data.readers import tfds
from tests.commands import ROOT, TINY, train
from tests.exchange.runs import succeed
from tests.families.pictures import OF_IMAGES, bindings
from tests.images import TINY_RESNET, tiled_transformer, write_folders
from tests.manual.pages import PAGES, commands, snippets
from tests.media import tiny as media
from tests.media.tiny import write_speech
from tests.post_training.inputs import CONVERSATIONS, PREFERENCES, write_lines
from tests.post_training.templates import chat_model

pytestmark = pytest.mark.slow
# What only the network or another program could give, and a module that a test of its own writes.
ABSENT = "microsoft/resnet-50", "old_run/model.ckpt-1000000", "my_layers"
ABSENT += "hellaswag,arc_easy", "t2t_data/vocab.subwords", "openai/whisper-tiny"
ABSENT += "runs/whisper", "runs/calls", "runs/vqa"
STAND_INS = {"HuggingFaceTB/SmolLM2-135M": "llama", "google-bert/bert-base-uncased": "bert"}
STAND_INS |= {"Qwen/Qwen3-8B": "qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct": "chat"}
TEXTS = "my_text", "held_out", "first_90_percent", "last_10_percent"
LINES = "inputs.txt", "english.txt", "ours.de", "newstest.de", "newstest.en"


@pytest.fixture
def runs(tmp_path, monkeypatch, text_file, pairs_file, trained_run, pairs_run, resnet_run):
    """Fills the current folder, and gives the runs that a page may take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tfds, "Dataset", lambda name, *_: pytest.fail(f"{name} needs a network."))
    monkeypatch.setattr("sys.stdin", io.StringIO("after 8\n"))
    for name in TEXTS:
        shutil.copy(text_file, f"{name}.txt")
    for name in LINES:
        (tmp_path / name).write_text("after 8\n1\n")
    shutil.copy(pairs_file, "pairs.tsv")
    rows = "".join(f"{n} stars,{'good' if n % 2 else 'bad'}\n" for n in range(20))
    (tmp_path / "reviews.csv").write_text("text,label\n" + rows)
    (tmp_path / "instructions.json").write_text(json.dumps([{"instruction": "a", "output": "b"}]))
    write_lines(tmp_path / "chats.jsonl", CONVERSATIONS)
    write_lines(tmp_path / "preferences.jsonl", PREFERENCES * 3)
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "2 + 3 =", "answer": "5"}])
    (tmp_path / "my_rewards.py").write_text(
        *snippets("python", [ROOT / "docs/guides/post_training.md"])
    )
    monkeypatch.syspath_prepend(tmp_path)
    write_speech(tmp_path).rename("calls.csv")
    (tmp_path / "corpus").mkdir()
    with gzip.open("corpus/a.jsonl.gz", "wt") as file:
        json.dump({"text": text_file.read_text()}, file)
    write_folders(tmp_path / "pets")
    (tmp_path / "pets/ant").rename("pets/cat")
    (tmp_path / "pets/bee").rename("pets/ship")
    shutil.copytree("pets/cat", "new_photos")
    shutil.copy("pets/cat/00.png", "photo.jpg")
    succeed("export", f"--model_dir={pairs_run}", "--output=google-t5/t5-small")
    usual = dict.fromkeys(["runs/a", "runs/dense", "runs/large"], trained_run)
    return usual | {"runs/t5": pairs_run, "runs/tuned": pairs_run, "runs/resnet": resnet_run}


def stand_in_for(name, folder, text_file):
    """Makes a tiny model in a folder of the name that a page fetches from the hub."""
    if name == "Qwen/Qwen3-8B":
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(
            '{"model_type": "qwen3", "num_hidden_layers": 2}'
        )
        return
    if STAND_INS[name] == "chat":
        chat_model(folder / name)
        return
    model = f"--gin_file=models/{STAND_INS[name]}.gin"
    run = train(folder / STAND_INS[name], text_file, model, "--steps=0", "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={name}")


def scaled_down(words, folder):
    bucket = f"file://{folder}/bucket"
    words = [{"32000": "300"}.get(x, x.replace("gs://BUCKET", bucket)) for x in words]
    text = " ".join(words)
    if words[0] == "launch":
        return [*words[:2], "--dry_run", *words[2:]]
    if "cells" in words:
        small = (f"--gin_param={x}" for x in media.bindings("nas_seq2_seq"))
        return [*words, "--trials=1", "--steps=2", "--mesh=batch:2", *small]
    if words[0] == "sweep":
        return [*words, "--trials=1", "--steps=2", "--mesh=batch:2", *TINY]
    if words[0] == "play":
        return [*words, "--episodes=4", "--mesh=batch:2"]
    if words[0] == "average":
        return [*words, "--last=1"]
    if words[0] == "plan":
        return words if "--compile" in words else [*words, "--no_compile"]
    if words[0] == "train":
        words += ["--steps=2", "--gin_param=batch_size=8"]
        if "cifar10" in text:
            words += [x for x in tiled_transformer() if "param" in x and "Tile" not in x]
            words += ["--data=pets", "--eval_data=pets"]
        elif small := next((x for x in OF_IMAGES if f"models/{x}.gin" in words), None):
            words += [f"--gin_param={x}" for x in bindings(small)]
        elif small := next((x for x in media.TINY if f"models/{x}.gin" in words), None):
            more = media.PLAY["simple"] * ("simple" in words)
            more += " num_actions=0 reward_classes=0" * (small in media.VIDEO)
            words += [f"--gin_param={x}" for x in media.bindings(small, more)]
        elif "resnet" in text:
            words += TINY_RESNET[1:2]
        elif "--init_from" not in words:
            kept = ["batch_size", "num_layers"] if "stage" in text else ["batch_size"]
            words += [x for x in TINY[1:] if not any(name in x for name in kept)]
    takes_mesh = words[0] in (
        "train",
        "eval",
        "sample",
        "score",
        "classify",
        "bleu",
        "prune",
        "attack",
    )
    return words + ["--mesh=batch:2"] * (takes_mesh and "--mesh" not in words)


@pytest.mark.parametrize("page", [x for x in PAGES if commands([x])], ids=lambda x: x.stem)
def test_a_pages_commands_work(page, runs, tmp_path, text_file):
    for words in commands([page]):
        if set(ABSENT) & set(words) or words[0] == "serve":  # A server never ends.
            continue
        for name in STAND_INS.keys() & set(words):
            if not (tmp_path / name).exists():
                stand_in_for(name, tmp_path, text_file)
        own = words[words.index("--model_dir") + 1] if "--model_dir" in words else None
        made = own if words[0] in ("train", "import") else None
        if made and made.startswith("runs/"):
            shutil.rmtree(made, ignore_errors=True)
        for name in runs.keys() & set(words) - {made}:
            if not (tmp_path / name).exists():
                shutil.copytree(runs[name], name)
        succeed(*scaled_down(words, tmp_path))


def test_the_predictor_decodes(runs, capsys):
    shutil.copytree(runs["runs/t5"], "runs/t5")
    (snippet,) = snippets("python", [x for x in PAGES if x.stem == "decoding"])
    exec(snippet, {})
    assert capsys.readouterr().out.endswith("]\n")
