"""Fetching a model from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtf_lib.exchange.hugging_face.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    WEIGHTS,
    shard_names,
)
from mtf_lib.exchange.hugging_face.reading import check_config
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

ADAPTER_ADVICE = "It is an adapter: give it as --adapter, and its base model as --from."
# What an import reads beside the weights.
_WANTED = [
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "chat_template.json", "*.jinja"),
]
# Of the subfolders, only chat templates are read.
_UNWANTED = ["*/*.json", "*/*.model", "*/*.txt"]


@contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    """Turns the hub client's errors about the model `name` into ours."""
    from huggingface_hub import errors

    try:
        yield
    except UserError:
        raise
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise UserError(
            f"{name} is neither a folder nor a model that the hub gives you. A gated one needs "
            f"HF_TOKEN. ({str(error).splitlines()[0]})"
        ) from error
    except Exception as error:  # Each version of the client has its own network errors.
        raise JobError(
            f"{name} is not a folder, and fetching it failed: {str(error).splitlines()[0]}"
        ) from error


def _file_names(name: str, revision: str | None) -> list[str]:
    """The paths of a model's files on the hub, or if that cannot be reached, in the cache."""
    import huggingface_hub as hub

    try:
        return [file.rfilename for file in hub.model_info(name, revision=revision).siblings or ()]
    except Exception as error:  # Each version of the client has its own network errors.
        try:
            folder = Path(hub.snapshot_download(name, revision=revision, local_files_only=True))
        except hub.errors.LocalEntryNotFoundError as absent:
            # The cache need not have all the files, since we fetch only some.
            if not getattr(absent, "snapshot_path", None):
                raise error from None
            folder = Path(absent.snapshot_path)  # type: ignore[attr-defined]
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _fetch(name: str, revision: str | None, file_name: str) -> Path:
    """Downloads one of a model's files unless it is in the cache, and returns its path there.

    Files are fetched one by one, as `transformers` does, since some mirrors serve no snapshots.
    """
    import huggingface_hub as hub

    return Path(hub.hf_hub_download(name, file_name, revision=revision))


def is_hub_name(name: str) -> bool:
    """Whether a name that no file has could be a model's on the hub, and is not plainly a path."""
    return not name.startswith((".", "/", "~")) and name.count("/") <= 1


def _fetch_described(name: str, revision: str | None, config_name: str) -> tuple[Path, list[str]]:
    """Downloads only the file `config_name`. Returns its folder, and the names of all the files."""
    log.info("Fetching %s from the Hugging Face hub", name)
    with _reporting_errors(name):
        file_names = _file_names(name, revision)
    if config_name not in file_names:
        advice = f" {ADAPTER_ADVICE}" if ADAPTER_CONFIG in file_names else ""
        raise UserError(f"{name} has no {config_name}.{advice}")
    with _reporting_errors(name):
        return _fetch(name, revision, config_name).parent, file_names


def download_config(name: str, revision: str | None) -> Path:
    """Downloads a model's `config.json` alone, and returns its folder in the hub's cache."""
    folder, _ = _fetch_described(name, revision, CONFIG)
    return folder


def download_adapter(name: str) -> Path:
    """Downloads a PEFT adapter, and returns its folder in the hub's cache."""
    folder, file_names = _fetch_described(name, None, ADAPTER_CONFIG)
    if ADAPTER_WEIGHTS in file_names:
        with _reporting_errors(name):
            _fetch(name, None, ADAPTER_WEIGHTS)
    return folder


def download(name: str, revision: str | None) -> Path:
    """Downloads a model, and returns its folder in the hub's cache.

    Its config is fetched and checked first, so that a refusal wastes no download of weights.
    """
    from huggingface_hub.utils import filter_repo_objects

    folder, file_names = _fetch_described(name, revision, CONFIG)
    check_config(folder)
    wanted = filter_repo_objects(file_names, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
    with _reporting_errors(name):
        paths = [_fetch(name, revision, file_name) for file_name in wanted]
        if WEIGHTS in file_names:
            paths.append(_fetch(name, revision, WEIGHTS))
        elif INDEX in file_names:
            index = _fetch(name, revision, INDEX)
            paths += [index, *(_fetch(name, revision, x) for x in shard_names(index.parent))]
    if not all(path.is_relative_to(folder) for path in paths):
        raise JobError(f"{name} changed on the hub while it was fetched. Import it again.")
    if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        raise UserError(
            f"{name} has no {WEIGHTS} in {revision or 'its main branch'}, and a pytorch_model.bin "
            "is a pickle, which is never loaded. Many such models have a pull request that adds "
            "safetensors: find its number N under Community on the model's page, and give "
            "--revision refs/pr/N."
        )
    return folder
