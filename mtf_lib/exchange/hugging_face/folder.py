"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which many checkpoints are in.
import numpy as np
from safetensors import SafetensorError, safe_open

from mtf_lib.system import text_files
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


def download(name: str, revision: str | None) -> str:
    """Only what an import reads, and so no pickle. Returns the folder in the hub's cache."""
    from huggingface_hub import errors, snapshot_download

    log.info("Fetching %s from the Hugging Face hub", name)
    wanted = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]
    try:
        return snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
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


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        values = json.loads("".join(text_files.read_blocks(str(path))))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


class Tensors:
    """Those of `model.safetensors`, or of the shards that its index lists."""

    def __init__(self, folder: Path) -> None:
        shards = read_json(folder / INDEX).get("weight_map", {}).values()
        names = (
            [WEIGHTS] if (folder / WEIGHTS).exists() else sorted(set(map(os.path.basename, shards)))
        )
        if not names:
            raise UserError(
                f"{folder} has no {WEIGHTS}. A pytorch_model.bin is a pickle, which is never "
                "loaded: save the model again with transformers."
            )
        self._homes: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in map(folder.joinpath, names):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  It is no dict.
                        self._homes[name], self.shapes[name] = (
                            path,
                            tuple(file.get_slice(name).get_shape()),
                        )
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}.") from error

    def read(self, name: str) -> np.ndarray:
        # Opened anew each time, since whatever is read of a mapped file stays in memory.
        with safe_open(self._homes[name], "numpy") as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                raise UserError(f"{name} in {self._homes[name]} is quantized, to {dtype}.")
            return file.get_tensor(name)
