"""The files of a Hugging Face model, in a folder or on the hub."""

import os
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which many checkpoints are in.
import numpy as np
from safetensors import SafetensorError, safe_open

from mtf_lib.exchange.settings import read_json_object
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
# What is read of a file stays in memory while it is open. Opening it again parses all its names.
_MOST_MAPPED_BYTES = 2**26


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    return read_json_object(str(path)) if path.exists() else {}


def shard_names(folder: Path) -> list[str]:
    """The files of safetensors that the folder's index lists."""
    listed = read_json(folder / INDEX).get("weight_map", {}).values()
    return sorted({os.path.basename(x) for x in listed if x.endswith(".safetensors")})


class SafetensorsReader:
    """Reads tensors from `model.safetensors`, or from the shards that its index lists."""

    def __init__(self, folder: Path, file_name: str = WEIGHTS) -> None:
        """Notes each tensor's file and shape. The weights are in `folder`, whole as `file_name`."""
        file_names = [file_name] if (folder / file_name).exists() else shard_names(folder)
        if not file_names:
            raise UserError(
                f"{folder} has no {file_name}. A .bin file is a pickle, which is never "
                "loaded: save the model again with transformers."
            )
        self._path_of_tensor: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0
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
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "numpy")
        file = self._open_files[path]
        dtype = file.get_slice(name).get_dtype()
        if dtype not in _FLOATS:
            raise UserError(f"{name} in {path} is quantized, to {dtype}.")
        tensor = file.get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files.clear()
            self._mapped_bytes = 0
        return tensor
