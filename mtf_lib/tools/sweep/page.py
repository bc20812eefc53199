"""A sweep's results as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from html import escape

from tabulate import tabulate

from mtf_lib.tools.sweep.search import Goal
from mtf_lib.tools.sweep.trials import COMPLETE, Trial

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
td, th { text-align: left !important; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #ddd }
svg { width: 100%; font-size: 12px }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
"""
_WIDTH, _HEIGHT = 800, 300
_LEFT, _TOP = 70, 10


def _chart(trials: Sequence[Trial], best: Trial) -> str:
    """Each trial's curve: the best one red, other complete ones blue, and the rest grey."""
    steps, values = zip(*(point for trial in trials for point in trial.curve), strict=True)
    low, high = min(values), max(values)
    last_step = max(steps)
    lines = []
    for trial in sorted(trials, key=lambda x: x is best):
        colour = "#ee6677" if trial is best else "#4477aa" if trial.state == COMPLETE else "#bbb"
        # A lone point shows only as a line to itself.
        points = " ".join(
            f"{_LEFT + _WIDTH * step / last_step:.1f},"
            f"{_TOP + _HEIGHT * (high - value) / ((high - low) or 1):.1f}"
            for step, value in trial.curve + trial.curve[-1:]
        )
        title = f"<title>Trial {trial.number}</title>"
        lines.append(f'<polyline stroke="{colour}" points="{points}">{title}</polyline>')
    bottom = _TOP + _HEIGHT
    return (
        f'<svg viewBox="0 0 {_LEFT + _WIDTH + 10} {bottom + 25}">{"".join(lines)}'
        f'<text y="{_TOP + 5}">{high:.4g}</text><text y="{bottom}">{low:.4g}</text>'
        f'<text x="{_LEFT}" y="{bottom + 20}">step 0</text>'
        f'<text x="{_LEFT + _WIDTH}" y="{bottom + 20}" text-anchor="end">{last_step}</text></svg>'
        "<p>The best trial is red, other complete ones are blue, and those stopped are grey.</p>"
    )


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def sweep_page(trials: Sequence[Trial], goal: Goal) -> str:
    """The curves, and a table of all trials in which the best comes first."""
    ranked = goal.ranked(trials)
    names = list(dict.fromkeys(name for trial in trials for name in trial.values))
    rows = [
        [
            trial.number,
            _shown(goal.of(trial)) if trial.curve else "",
            *(_shown(trial.values.get(name, "")) for name in names),
            f"{trial.state}: {trial.problem}" if trial.problem else trial.state,
        ]
        for trial in [*ranked, *(x for x in trials if x.state != COMPLETE)]
    ]
    table = tabulate(rows, ["Trial", goal.metric, *names, "State"], "html", disable_numparse=True)
    title = escape(f"Trials by their {'highest' if goal.maximize else 'lowest'} {goal.metric}")
    chart = _chart([x for x in trials if x.curve], ranked[0]) if ranked else ""
    return (
        f'<!doctype html><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f"<h1>{title}</h1>{chart}{table}\n"
    )
