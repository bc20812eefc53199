import os

import pytest
from hypothesis import settings

from mtf_lib.system.allocator import collect_garbage_seldom

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# TRL reports each trainer that is made, and the hub's client reads this only when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

collect_garbage_seldom()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all workers, so that they share compiled programs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["MTF_CACHE_DIR"] = str(shared / "cache")


@pytest.fixture
def background():
    """Starts `mtf` commands, and ends whatever is left of them after the test."""
    from tests.commands import spawn

    started = []

    def start(*arguments, **options):
        started.append(spawn(*arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "counting.txt"
    path.write_text("".join(f"{n} and one make {n + 1}.\n" for n in range(150)))
    return path


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, text_file):
    """Ten steps of the tiny model, with dropout, on one device. Do not change it."""
    from tests.commands import train

    return train(tmp_path_factory.mktemp("runs") / "tiny", text_file, "--mesh=batch:1")


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "next.tsv"
    path.write_text("".join(f"after {n**3}\t{n**3 + 1}\n" for n in range(30)))
    return path


@pytest.fixture(scope="session")
def pairs_run(tmp_path_factory, pairs_file):
    """The same for a tiny T5. Do not change it."""
    from tests.commands import TINY_T5, train

    return train(tmp_path_factory.mktemp("runs") / "t5", pairs_file, "--mesh=batch:1", *TINY_T5)


@pytest.fixture(scope="session")
def image_folders(tmp_path_factory):
    from tests.images import write_folders

    return write_folders(tmp_path_factory.mktemp("my images"))


@pytest.fixture(scope="session")
def resnet_run(tmp_path_factory, image_folders):
    """Four steps of a tiny ResNet on those, on one device. Do not change it."""
    from tests.images import TINY_RESNET, train_on_images

    folder = tmp_path_factory.mktemp("runs") / "resnet"
    return train_on_images(folder, image_folders, *TINY_RESNET, "--mesh=batch:1")


@pytest.fixture(scope="module")
def tfds(tmp_path_factory):
    """With an empty data folder. It reads TFDS_DATA_DIR only when it is imported."""
    from mtf_lib.compat.tfds import import_tfds

    module = import_tfds()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module.core.constants, "DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        yield module


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny chat model in Hugging Face's format."""
    from tests.post_training.templates import chat_model

    return chat_model(tmp_path_factory.mktemp("chat") / "model", eos="<|im_end|>")


@pytest.fixture(scope="session")
def chat_run(chat_folder):
    """That model, imported. Do not change it."""
    from tests.exchange.runs import succeed

    run = chat_folder.with_name("run")
    succeed("import", f"--from={chat_folder}", f"--model_dir={run}")
    return run


@pytest.fixture(scope="session")
def tuning(chat_run):
    """Gives the arguments of a command that tunes `chat_run` by an objective."""
    from tests.post_training.inputs import tuning_command

    return tuning_command(chat_run)


@pytest.fixture
def unoptimized_graphs(monkeypatch):
    """Under the estimator, TensorFlow would spend up to minutes on optimizing one step's graph."""
    from mtf_lib.runners.choice import default_runner

    if default_runner() != "estimator":
        return
    from mtf_lib.runners.estimator import estimators

    def unoptimized(*arguments, usual=estimators._session_config):
        config = usual(*arguments)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        return config

    monkeypatch.setattr(estimators, "_session_config", unoptimized)
