"""lm-evaluation-harness gives the same results with our model as with its own for Hugging Face."""

import importlib

import pytest
import yaml
from tokenizers import Tokenizer

import mtf_lib
from mtf_lib.jobs.evaluation.harness_tasks import import_harness
from tests.commands import mtf
from tests.exchange.runs import succeed
from tests.exchange.tokenizer_folders import VOCAB_SIZE, model_folder, update_json
from tests.post_training.inputs import write_lines
from tests.post_training.templates import chat_model

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": f"{x}?", "choices": ["Paris", "Rome is", "a fox"], "label": n % 3, "answer": "is"}
    for n, x in enumerate(["The capital", "Hello there ", "the lazy dogs " * 30, "Hi", "colour"])
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "guess": {
        "output_type": "loglikelihood",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "byte_perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["a", "he"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    files = {"test": str(write_lines(folder / "questions.jsonl", QUESTIONS))}
    usual = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    usual |= {"dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    usual |= {"doc_to_text": "{{question}}", "doc_to_target": "answer"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.dump({"task": name} | usual | settings))
    return folder


def evaluated(model, tasks, names, **settings):
    harness = import_harness()
    manager = importlib.import_module("lm_eval.tasks").TaskManager(
        include_path=str(tasks), include_defaults=False
    )
    settings |= {"task_manager": manager, "bootstrap_iters": 0}
    return harness.simple_evaluate(model, tasks=names, **settings)


def flattened(values):
    is_list = isinstance(values, list | tuple)
    return [x for value in values for x in flattened(value)] if is_list else [values]


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "chat"])
def test_every_kind_of_request_gets_the_same_answer(tasks, tmp_path, kind):
    folder = tmp_path / "model"
    if kind == "chat":
        chat_model(folder, eos="<|im_end|>")
    else:
        model_folder(folder, kind, "tokenizer_json")
    # We never generate an id that has no token, and `transformers` does.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"[{n}]" for n in range(tokenizer.get_vocab_size(), VOCAB_SIZE)])
    tokenizer.save(str(folder / "tokenizer.json"))
    if kind != "byte_level":
        update_json(folder / "config.json", max_position_embeddings=64)
    succeed("import", f"--from={folder}", f"--model_dir={tmp_path}/run")
    import_harness()
    backend = importlib.import_module("lm_eval.models.huggingface").HFLM
    names = [x for x in TASKS if kind != "chat" or x != "read"]
    settings = {"apply_chat_template": True, "num_fewshot": 1} if kind == "chat" else {}
    expected = evaluated(backend(str(folder), device="cpu"), tasks, names, **settings)
    with mtf_lib.harness_model(tmp_path / "run", mesh="batch:2,model:2", batch_size=4) as model:
        ours = evaluated(model, tasks, names, **settings)
    for name in names:
        answers = [flattened([x["resps"] for x in y["samples"][name]]) for y in (ours, expected)]
        for answer, theirs in zip(*answers, strict=True):
            is_number = isinstance(theirs, float)
            assert answer == (pytest.approx(theirs, rel=1e-5, abs=1e-4) if is_number else theirs)

    flags = ["--chat", "--num_fewshot=1"] * (kind == "chat")
    command = "eval", f"--model_dir={tmp_path}/run", f"--include_path={tasks}", "--mesh=batch:1"
    lines = mtf(*command, f"--tasks={','.join(names)}", *flags).records
    assert sorted(line["task"] for line in lines) == names
    for line in lines:
        for metric in TASKS[line["task"]]["metric_list"]:
            theirs = expected["results"][line["task"]][f"{metric['metric']},none"]
            assert line[metric["metric"]] == pytest.approx(theirs, rel=1e-4)


def test_an_unknown_task_is_named(tasks, chat_run):
    result = mtf("eval", f"--model_dir={chat_run}", f"--include_path={tasks}", "--tasks=chose")
    assert "There is no task 'chose'." in result.err and "choose" in result.err
