"""`mtf check`."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from mtf_lib.checkpoint.writing import check_model_dir
from mtf_lib.cli.common import cluster_of
from mtf_lib.cli.results import write_file
from mtf_lib.cluster.hosts import Hosts
from mtf_lib.core.layout import DEFAULT_LAYOUT, DeviceMesh, Layout, Placement
from mtf_lib.runners.choice import check_installed, start_runner
from mtf_lib.system import files
from mtf_lib.system.errors import FAILED, UserError
from mtf_lib.system.progress import log

if TYPE_CHECKING:
    from mtf_lib.checking.report import Finding


def _placed(mesh: DeviceMesh) -> Placement:
    """The default layout, by which the axes get the devices that they would get in a run."""
    return Placement.of(mesh, Layout.parse(DEFAULT_LAYOUT))


def _check_new(flag: str, path: str | None) -> None:
    if path and files.exists(files.absolute(path)):
        raise UserError(f"{flag} {path} exists already. Choose another name, or delete it.")


def _of_all_hosts(findings: list["Finding"], hosts: Hosts) -> list["Finding"]:
    """The findings, each of which has failed if it has on any host."""
    failures = {x.name: x.detail for x in findings if not x.passed}
    merged = {x.name: x for x in findings}
    for host, of_host in reversed(list(enumerate(hosts.exchange("check", failures)))):
        for name, detail in of_host.items():
            where = f" (seen by host {host})" if hosts.count > 1 else ""
            merged[name] = replace(merged[name], passed=False, detail=detail + where)
    return list(merged.values())


def run(options: Namespace) -> int:
    """Prints a report on the devices, and returns 1 if a check has failed."""
    check_installed("xla")
    from mtf_lib.checking.cases import comparisons
    from mtf_lib.checking.running import Checks
    from mtf_lib.checking.storage import check_storage

    _check_new("--output", options.output)
    _check_new("--record", options.record)
    mesh = None if options.mesh is None else DeviceMesh.parse(options.mesh)
    if options.record:
        if not mesh or options.model_dir or options.output or options.coordinator:
            raise UserError("--record takes the --mesh of the machine to check, and no other flag.")
        checks = Checks(mesh, _placed(mesh).axes_by_traffic, comparisons(mesh))
        write_file(options.record, checks.to_json())
        log.info("Run it with: python -m mtf_lib.checking.running %s", options.record)
        return 0
    model_dir = options.model_dir and files.absolute(options.model_dir)
    if model_dir:
        check_model_dir(model_dir)
    else:
        log.info("Without --model_dir, no save is tried")

    with start_runner("xla", mesh, _placed, cluster_of(options)) as runner:
        mesh = runner.placement.mesh
        cases = comparisons(mesh, on_cpu=runner.device_kind == "cpu")
        with runner.hosts.deadline("checking"):
            report = Checks(mesh, runner.placement.axes_by_traffic, cases).run()
        if model_dir:
            log.info("Checking a save in %s", model_dir)
            report.findings.append(check_storage(runner, model_dir))
        report.findings = _of_all_hosts(report.findings, runner.hosts)
        if runner.hosts.is_leader:
            print(report, flush=True)
            if options.output:
                write_file(options.output, json.dumps(report.record, indent=1) + "\n")
    return FAILED if report.failures else 0
