"""Fetching a model from the Hugging Face hub."""

from pathlib import Path

from mtf_lib.exchange.hugging_face.folder import CONFIG, INDEX, WEIGHTS
from mtf_lib.exchange.hugging_face.reading import check_config
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

# Only what an import reads, and so no pickle.
_WANTED = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]
# Of the subfolders, only chat templates are read.
_UNWANTED = ["*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt"]


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads the model's files that match `patterns`, and returns their folder in the cache."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_UNWANTED
            )
        )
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


def download(name: str, revision: str | None) -> Path:
    """Downloads a model, and returns its folder in the hub's cache.

    Its config is fetched and checked first, so that a refusal wastes no download of weights.
    """
    log.info("Fetching %s from the Hugging Face hub", name)
    folder = _fetch(name, revision, [CONFIG])
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} has no {CONFIG}, so it is not a model of transformers.")
    check_config(folder)
    folder = _fetch(name, revision, _WANTED)
    if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        raise UserError(
            f"{name} has no {WEIGHTS} in {revision or 'its main branch'}, and a pytorch_model.bin "
            "is a pickle, which is never loaded. Many such models have a pull request that adds "
            "safetensors: find its number N under Community on the model's page, and give "
            "--revision refs/pr/N."
        )
    return folder
