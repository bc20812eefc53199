"""A lowered program is plain data, so it can be stored or run where TensorFlow is absent."""

import base64
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp

from mtf_lib.core.layout import Axes, DeviceMesh
from mtf_lib.system.errors import UserError

FORMAT_VERSION = 2
# A custom call with this prefix names a kernel. Its backend_config holds attributes, as JSON.
MARKER_PREFIX = "mtf_lib."
# The marker that calls one of a program's routines, by its `number`.
ROUTINE = "routine"


@dataclass(frozen=True)
class ArraySpec:
    """A whole tensor, and the mesh axes that split each of its dimensions."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    split: tuple[Axes, ...]

    def slice_shape(self, mesh: DeviceMesh) -> tuple[int, ...]:
        """The shape of the part that one device holds."""
        parts = zip(self.shape, self.split, strict=True)
        return tuple(size // mesh.ways(axes) for size, axes in parts)

    def slice_bytes(self, mesh: DeviceMesh) -> int:
        """The size of the part that one device holds."""
        return math.prod(self.slice_shape(mesh)) * jnp.dtype(self.dtype).itemsize

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "ArraySpec":
        """Makes one from its fields as JSON gives them back, with lists in the place of tuples."""
        split = tuple(tuple(axes) for axes in fields["split"])
        return cls(fields["name"], tuple(fields["shape"]), fields["dtype"], split)


@dataclass(frozen=True)
class Program:
    """One core's HLO, from (core number, *inputs, *variables) to (*outputs, *updates).

    Attributes:
        fast_float32: The devices may round the operands of its float32 products.
        routines: The HLO of the functions that its markers call, each from (core number, *inputs).
    """

    name: str
    mesh: DeviceMesh
    hlo: bytes
    inputs: tuple[ArraySpec, ...]
    variables: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    updates: tuple[ArraySpec, ...]
    fast_float32: bool = False
    routines: tuple[bytes, ...] = ()

    def to_json(self) -> str:
        """The program as text, with its HLO in base 64."""
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        fields["mesh"] = str(self.mesh)
        fields["hlo"] = base64.b64encode(self.hlo).decode()
        fields["routines"] = [base64.b64encode(hlo).decode() for hlo in self.routines]
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> "Program":
        """Reads what `to_json` wrote."""
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(f"Program format {fields['format_version']} needs a newer mtf_lib.")

        def specs(key: str) -> tuple[ArraySpec, ...]:
            return tuple(map(ArraySpec.from_fields, fields[key]))

        return cls(
            name=fields["name"],
            mesh=DeviceMesh.parse(fields["mesh"]),
            hlo=base64.b64decode(fields["hlo"]),
            inputs=specs("inputs"),
            variables=specs("variables"),
            outputs=specs("outputs"),
            updates=specs("updates"),
            fast_float32=fields.get("fast_float32", False),
            routines=tuple(map(base64.b64decode, fields.get("routines", ()))),
        )
