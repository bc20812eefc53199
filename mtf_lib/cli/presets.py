"""`mtf presets`."""

import fnmatch
import json
from argparse import Namespace

from mtf_lib.config.presets import describe, preset_names
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log


def _matching_presets(patterns: list[str]) -> list[str]:
    """The presets, in order, whose names equal a pattern or else hold it. No pattern means all."""
    all_names = preset_names()
    chosen: set[str] = set()
    for pattern in patterns or [""]:
        matches = [pattern] if pattern in all_names else fnmatch.filter(all_names, f"*{pattern}*")
        if not matches:
            raise UserError(f"No preset's name holds '{pattern}'.{suggest(pattern, all_names)}")
        chosen.update(matches)
    return sorted(chosen)


def run(options: Namespace) -> None:
    """Prints a row of a table, or a line of JSON, for each preset that is asked for."""
    check_count("--vocab", options.vocab, least=2)
    names = _matching_presets(options.names)
    log.info("Text models are counted with %s ids, and classifiers with 10 classes", options.vocab)
    name_width = max(map(len, names))

    def table_row(name: str, model: str, parameters: str, batch: object, mesh: str) -> str:
        return f"{name:{name_width}}  {model:16}  {parameters:>14}  {batch:>5}  {mesh}"

    if not options.json:
        print(table_row("name", "model", "parameters", "batch", "mesh"))
    for name in names:  # Each takes a moment, so it is printed at once.
        preset = describe(name, options.vocab)
        if options.json:
            line = json.dumps(preset)
        else:
            parameters = f"{preset['parameters']:,}"
            line = table_row(
                preset["name"], preset["model"], parameters, preset["batch_size"], preset["mesh"]
            )
        print(line, flush=True)
