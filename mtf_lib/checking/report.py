"""What a check of the hardware has found."""

import platform
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh

from mtf_lib import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `detail` gives its figure, or says what went wrong."""

    name: str
    passed: bool
    detail: str


@dataclass
class Report:
    """The devices, what was checked on them, and their rates.

    Attributes:
        mesh: With its axes in order from the farthest devices to the closest.
        rates: `products` has a device's FLOPs a second by type, `memory` its bytes a second, and
            `all_reduce` for each axis the bytes of a device's tensor that are summed in a second.
    """

    mesh: str
    device_kind: str
    hosts: int
    slices: int
    software: str
    findings: list[Finding] = field(default_factory=list)
    rates: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def about(cls, mesh: Mesh, by_traffic: tuple[str, ...]) -> "Report":
        """An empty report on the devices of `mesh`."""
        devices = list(mesh.devices.flat)
        runtime = devices[0].client.platform_version.splitlines()[-1]
        return cls(
            mesh=",".join(f"{axis}:{mesh.shape[axis]}" for axis in by_traffic),
            device_kind=devices[0].device_kind,
            hosts=len({device.process_index for device in devices}),
            slices=len({getattr(x, "slice_index", 0) for x in devices if x.platform == "tpu"}) or 1,
            software=(
                f"mtf_lib {__version__}, JAX {jax.__version__} ({runtime}), "
                f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
            ),
        )

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]

    @property
    def record(self) -> dict[str, Any]:
        """The report as JSON can hold it."""
        return {"format_version": FORMAT_VERSION, "passed": not self.failures, **asdict(self)}

    def __str__(self) -> str:
        lines = [
            self.software,
            f"Mesh {self.mesh} of {self.device_kind}, on {self.hosts} host(s)",
            "",
        ]
        lines += [
            f"{'ok' if x.passed else 'FAILED':6}  {x.name}: {x.detail}" for x in self.findings
        ]
        lines.append("")
        for dtype, rate in self.rates["products"].items():
            lines.append(f"Products in {dtype}: {rate / 1e12:.3g} TFLOP/s a device")
        lines.append(f"Memory: {self.rates['memory'] / 1e9:.3g} GB/s a device")
        for axis, rate in self.rates["all_reduce"].items():
            lines.append(f"All-reduce over {axis}: {rate / 1e9:.3g} GB/s")
        count = len(self.findings)
        failed = len(self.failures)
        verdict = f"{failed} of {count} checks FAILED." if failed else f"All {count} checks passed."
        return "\n".join([*lines, "", verdict])
