"""Running the checks that need only JAX, also from a recording: `python -m` this module FILE."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from mtf_lib.checking import rates
from mtf_lib.checking.collectives import check_collectives
from mtf_lib.checking.comparison import Comparer, Comparison
from mtf_lib.checking.report import Finding, Report
from mtf_lib.core.layout import Axes, DeviceMesh
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.program import Program
from mtf_lib.system.errors import BAD_INPUT, FAILED, UserError
from mtf_lib.system.progress import log

FORMAT_VERSION = 1


class Checks(NamedTuple):
    """The comparisons to run on a mesh. `by_traffic` lists its axes, the closest devices last."""

    mesh: DeviceMesh
    by_traffic: Axes
    comparisons: Iterable[Comparison]

    def to_json(self) -> str:
        """The text of a recording."""
        comparisons = [
            vars(x) | {"tested": x.tested.to_json(), "reference": x.reference.to_json()}
            for x in self.comparisons
        ]
        fields = {"mesh": str(self.mesh), "by_traffic": self.by_traffic, "comparisons": comparisons}
        return json.dumps({"format_version": FORMAT_VERSION, **fields})

    @classmethod
    def read(cls, path: Path) -> "Checks":
        """Reads the recording that `mtf check --record` has written."""
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} needs a newer mtf_lib.")
            comparisons = [
                Comparison(
                    **x | {key: Program.from_json(x[key]) for key in ("tested", "reference")}
                )
                for x in fields["comparisons"]
            ]
            return cls(DeviceMesh.parse(fields["mesh"]), tuple(fields["by_traffic"]), comparisons)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"Cannot read {path} as a recorded check: {error!r}.") from error

    def run(self) -> Report:
        """Runs them on this job's devices, with the collectives and the measurements."""
        mesh = devices.arrange(self.mesh, self.by_traffic)
        report = Report.about(mesh, self.by_traffic)
        log.info("Checking the collectives")
        report.findings += check_collectives(mesh)
        compare = Comparer(mesh)
        for comparison in self.comparisons:
            log.info("Checking %s", comparison.name)
            try:
                report.findings.append(compare(comparison))
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                cause = str(error).partition("\n")[0][:300]
                report.findings.append(Finding(comparison.name, False, f"it did not run: {cause}"))
        log.info("Measuring the rates")
        report.rates = rates.measure(mesh)
        return report


def main() -> int:
    """Prints the report of a recording's checks on this machine, and returns the exit status."""
    parser = argparse.ArgumentParser(description="Run what mtf check --record has written.")
    parser.add_argument("recording", type=Path)
    parser.add_argument("--json", action="store_true", help="print what plan --measured reads")
    options = parser.parse_args()
    try:
        checks = Checks.read(options.recording)
        devices.start(checks.mesh)
        report = checks.run()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT
    print(json.dumps(report.record) if options.json else report)
    return FAILED if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
