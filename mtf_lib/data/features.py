"""The arrays that a batch is made of.

Every batch of text has `inputs`, `targets`, `segment` and `position`, each [batch, length]. Where
an encoder reads the input apart, it also has `source`, `source_segment` and `source_position`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.system.checks import check_choice
from mtf_lib.system.errors import UserError

TEXT_FEATURES = ("inputs", "targets", "segment", "position")
SOURCE_FEATURES = ("source", "source_segment", "source_position")
# In a batch of preferences, the rejected texts have the same arrays under this prefix.
REJECTED = "rejected_"
# In `targets`, where nothing is to be predicted.
UNSCORED = -1
# In a batch of arrays: False where an example is only padding.
REAL = "_real"
IMAGE = "image"
LABEL = "label"
# The image from which a model makes another.
SOURCE = "source"
# How many values a colour of a pixel can have.
PIXEL_LEVELS = 256
_DTYPES = ("float32", "int32", "bool")

# The arrays of one example, by name.
Example = dict[str, np.ndarray]
# Those of a batch, before they go to the devices.
HostBatch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Feature:
    """One array of a batch's row. Its `repr` is part of the fingerprints that runs resume by.

    Attributes:
        allowed: If set, data with a number outside this range is refused.
    """

    name: str
    dims: tuple[tuple[str, int], ...]
    dtype: str = "int32"
    allowed: range | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dims)


def declared_features(setting: str, declared: Mapping[str, Any]) -> tuple[Feature, ...]:
    """Reads a user's declaration of arrays, such as `{"x": ("pixels:64", "float32")}`.

    Each value is one example's named dimensions and its dtype, and perhaps the `range` of its
    numbers. `setting` is what error messages call the declaration.
    """
    features = []
    for name, description in declared.items():
        where = f"{setting}['{name}']"
        try:
            shape, dtype, *allowed = description
            dims = tuple(mtf.convert_to_shape(shape))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"""Cannot read {where}. Write it such as {{"x": ("pixels:64", "float32")}}."""
            ) from error
        check_choice(f"The type of {where}", dtype, _DTYPES)
        if allowed and not (len(allowed) == 1 and isinstance(allowed[0], range)):
            raise UserError(f"After its type, {where} can only have a range, such as range(10).")
        if "batch" in dict(dims):
            raise UserError(f"{where} is one example's, so leave `batch` out.")
        features.append(Feature(name, dims, dtype, *allowed))
    return tuple(features)
