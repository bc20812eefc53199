"""Telling the user how a step's pipelines run, and what slows them."""

from mtf_lib.core.step import Step
from mtf_lib.system.progress import log


def report_pipelines(step: Step) -> None:
    """Logs each pipeline's timetable, and warns of stages that idle or repeat each other's work."""
    graph = step.graph
    if graph.placement.ways("layers") > 1 and not graph.pipelines:
        log.warning("This model has no Stack to split, so all its stages do the same work.")
    for pipeline in dict.fromkeys(graph.pipelines):
        timetable = pipeline.timetable
        log.info("Pipeline of %s", pipeline)
        if pipeline.obstacle:
            log.warning(
                "More than %d microbatch(es) would change the results, since %s. That costs speed: "
                "each stage is idle for %.0f%% of the time.",
                timetable.microbatches,
                pipeline.obstacle,
                100 * timetable.idle_share,
            )
        if pipeline.other_layers:
            log.warning(
                "%d layer(s) of '%s' lie outside its pipeline, so every stage holds and computes "
                "them.",
                pipeline.other_layers,
                pipeline.name,
            )
