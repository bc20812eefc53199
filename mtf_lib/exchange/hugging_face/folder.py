"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which many checkpoints are in.
import numpy as np
from safetensors import SafetensorError, safe_open

from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# What PEFT puts before the name that a tensor has in the base model.
ADAPTER_PREFIX = "base_model.model."
INDEX = "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        values = json.loads("".join(text_files.read_blocks(str(path))))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


class SafetensorsReader:
    """Reads tensors from `model.safetensors`, or from the shards that its index lists."""

    def __init__(self, folder: Path, file_name: str = WEIGHTS) -> None:
        """Notes each tensor's file and shape. The weights are in `folder`, whole as `file_name`."""
        shards = read_json(folder / INDEX).get("weight_map", {}).values()
        if (folder / file_name).exists():
            file_names = [file_name]
        else:
            file_names = sorted({os.path.basename(shard) for shard in shards})
        if not file_names:
            raise UserError(
                f"{folder} has no {file_name}. A .bin file is a pickle, which is never "
                "loaded: save the model again with transformers."
            )
        self._path_of_tensor: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in map(folder.joinpath, file_names):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  It is no dict.
                        self._path_of_tensor[name] = path
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}.") from error

    def read(self, name: str) -> np.ndarray:
        """A tensor's value. Refuses one that is not stored as floats."""
        path = self._path_of_tensor[name]
        # Opened anew each time, since whatever is read of a mapped file stays in memory.
        with safe_open(path, "numpy") as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in _FLOATS:
                raise UserError(f"{name} in {path} is quantized, to {dtype}.")
            return file.get_tensor(name)
