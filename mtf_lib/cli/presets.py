"""`mtf presets`."""

import fnmatch
import json
from argparse import Namespace

from mtf_lib.config.presets import describe, preset_names
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log


def run(options: Namespace) -> None:
    check_count("--vocab", options.vocab, least=2)
    every, names = preset_names(), set[str]()
    for pattern in options.names or [""]:
        found = {pattern} & set(every) or fnmatch.filter(every, f"*{pattern}*")
        if not found:
            raise UserError(f"No preset's name holds '{pattern}'.{suggest(pattern, every)}")
        names.update(found)
    log.info("Text models are counted with %s ids, and classifiers with 10 classes", options.vocab)
    row = f"{{name:{max(map(len, names))}}}  "
    row += "{model:16}  {parameters:>14}  {batch_size:>5}  {mesh}"
    if not options.json:
        titles = {x: x for x in ("name", "model", "parameters", "mesh")}
        print(row.format(**titles, batch_size="batch"))
    for name in sorted(names):  # Each takes a moment, so it is printed at once.
        x = describe(name, options.vocab)
        line = row.format(**x | {"parameters": f"{x['parameters']:,}"})
        print(json.dumps(x) if options.json else line, flush=True)
