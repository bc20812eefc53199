"""TFRecords as the arrays of a model, such as Tensor2Tensor's records of genes and time series."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_lib.data.features import Feature
from mtf_lib.data.readers.example_files import ExampleFile
from mtf_lib.system.errors import UserError

# Ids 0 and 1 pad and end a sequence.
_FIRST_ID = 2
_BASES_IN_A_TOKEN = 4


@functools.cache
def _bases_of_tokens() -> np.ndarray:
    """For each of Tensor2Tensor's ids of DNA its bases, as places in 'ACGTN', or -1 past the end.

    Its tokens are the runs of one to four letters, in alphabetical order.
    """
    lengths = range(1, _BASES_IN_A_TOKEN + 1)
    runs = sorted("".join(x) for n in lengths for x in itertools.product("ACGTN", repeat=n))
    tokens = [""] * _FIRST_ID + runs
    return np.array([["ACGTN".find(x) for x in run.ljust(_BASES_IN_A_TOKEN)] for run in tokens])


def _of_a_gene(lists: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A record of gene expression, as the arrays of `GeneExpression`."""
    table, ids = _bases_of_tokens(), np.array(lists["inputs"])
    if ids.dtype.kind != "i" or not np.isin(ids, range(len(table))).all():
        raise UserError(f"{where}: 'inputs' must be the ids of runs of four bases.")
    bases = table[ids].ravel()
    return {"bases": bases[bases >= 0], "counts": lists["targets"]}


def record_arrays(path: str, features: Sequence[Feature]) -> dict[str, np.ndarray]:
    """For each of `features`, the list of that name in all of a file's records, in its shape."""
    records = ExampleFile(path)
    names = [x.name for x in features]
    columns: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for number in range(len(records)):
        where, lists = records.where(number), records.read(number)
        if "bases" in names and lists.keys() >= {"inputs", "targets"}:
            lists = _of_a_gene(lists, where)
        for x in features:
            if x.name not in lists:
                raise UserError(f"{where}: expected '{x.name}', but it has {sorted(lists)}.")
            values = np.array(lists[x.name])
            if values.size != math.prod(x.shape):
                raise UserError(
                    f"{where}: '{x.name}' has {values.size} numbers, but the model takes "
                    f"{list(x.shape)}."
                )
            narrow = values.astype(np.float32) if values.dtype.kind == "f" else values
            columns[x.name].append(narrow.reshape(x.shape))
    return {x.name: np.reshape(columns[x.name], (len(records), *x.shape)) for x in features}
