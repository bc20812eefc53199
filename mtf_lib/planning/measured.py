"""Planning with the rates that `mtf check` has measured, in the place of published ones."""

from dataclasses import replace

from mtf_lib.cluster.hardware import PRODUCT_EFFICIENCY, Hardware
from mtf_lib.core.layout import DeviceMesh, Layout, Placement
from mtf_lib.system import files, stored
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

# That of the report, which `checking/report.py` writes.
FORMAT_VERSION = 1


def _with_rates(hardware: Hardware, report: dict) -> Hardware:
    """`hardware` with the products, memory and links of the devices that `report` is about."""
    rates = report["rates"]
    bandwidths = rates["all_reduce"]
    for value in (*rates["products"].values(), rates["memory"], *bandwidths.values()):
        check_number("Each rate of --measured", value, positive=True)
    in_bfloat16 = rates["products"]["bfloat16"]
    chip = replace(
        hardware.chip,
        flops=in_bfloat16 / PRODUCT_EFFICIENCY,
        float32_slowdown=in_bfloat16 / rates["products"]["float32"],
        memory_bandwidth=rates["memory"],
    )
    # The report lists the mesh's axes from the farthest devices to the closest.
    placement = Placement(DeviceMesh.parse(report["mesh"]), Layout())
    checked = replace(hardware, chip=chip, devices=placement.mesh.size, slices=report["slices"])
    factors: dict[bool, list[float]] = {False: [], True: []}
    size = 2**40  # So large that latency plays no part.
    for axis, bandwidth in bandwidths.items():
        group = checked.group(placement, (axis,))
        expected = size / checked.collective_seconds("all_reduce", size, group)
        factors[group.is_spread].append(bandwidth / expected)
    chip = replace(
        chip,
        link_bandwidth=chip.link_bandwidth * min(factors[False], default=1),
        network_bandwidth=chip.network_bandwidth * min(factors[True], default=1),
    )
    return replace(hardware, name=f"{hardware.name}, as measured", chip=chip)


def as_measured(hardware: Hardware, path: str) -> Hardware:
    """`hardware` with the rates in the file that `mtf check --output` has written."""
    report = stored.read_record(files.absolute(path), FORMAT_VERSION)
    if report is None:
        raise UserError(f"--measured {path} does not exist. Write it with mtf check --output.")
    try:
        kind = Hardware.of_kind(report["device_kind"], 1).chip.name
        if kind != hardware.chip.name:
            raise UserError(
                f"--measured {path} is of {report['device_kind']}, not of {hardware.name}."
            )
        return _with_rates(hardware, report)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"--measured {path} is no report of mtf check: {error!r}.") from error
