"""A lowered program is plain data, so it can be stored or run where TensorFlow is absent."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

from mtf_lib.core.layout import Axes, DeviceMesh
from mtf_lib.system.errors import UserError

FORMAT_VERSION = 1
# A custom call with this prefix names a kernel. Its backend_config holds attributes, as JSON.
MARKER_PREFIX = "mtf_lib."


@dataclass(frozen=True)
class ArraySpec:
    """A whole tensor, and the mesh axes that split each of its dimensions."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    split: tuple[Axes, ...]

    def slice_shape(self, mesh: DeviceMesh) -> tuple[int, ...]:
        parts = zip(self.shape, self.split, strict=True)
        return tuple(size // mesh.ways(axes) for size, axes in parts)


@dataclass(frozen=True)
class Program:
    """One core's HLO, from (core number, *inputs, *variables) to (*outputs, *updates)."""

    name: str
    mesh: DeviceMesh
    hlo: bytes
    inputs: tuple[ArraySpec, ...]
    variables: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    updates: tuple[ArraySpec, ...]

    def to_json(self) -> str:
        text = {"mesh": str(self.mesh), "hlo": base64.b64encode(self.hlo).decode()}
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self), **text})

    @classmethod
    def from_json(cls, text: str) -> "Program":
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(f"Program format {fields['format_version']} needs a newer mtf_lib.")

        def spec(x: dict[str, Any]) -> ArraySpec:
            return ArraySpec(
                x["name"], tuple(x["shape"]), x["dtype"], tuple(map(tuple, x["split"]))
            )

        return cls(
            fields["name"],
            DeviceMesh.parse(fields["mesh"]),
            base64.b64decode(fields["hlo"]),
            *(
                tuple(map(spec, fields[key]))
                for key in ("inputs", "variables", "outputs", "updates")
            ),
        )
