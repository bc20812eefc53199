"""Choosing few cases that between them hold every pair of values."""

import itertools
import random


def pairs(case):
    return set(itertools.combinations(zip(case._fields, case, strict=True), 2))


def refusals(case, refused):
    """Those of the `refused` groups of values that are all in this case."""
    return [together for together in refused if set(together) <= set(case)]


def covering_cases(kind, values, refused):
    """Greedily: the case that works and has the most new pairs. Then one for each refusal.

    So a refused pair has a case of its own, and hides no other pair.
    """
    everything = list(itertools.starmap(kind, itertools.product(*values)))
    random.Random(0).shuffle(everything)
    everything.sort(key=lambda x: x.hosts)  # Of two that cover as much, this one takes less time.
    working = {x: pairs(x) for x in everything if not refusals(x, refused)}
    left, chosen = set().union(*working.values()), []
    while left:
        chosen.append(max(working, key=lambda x: len(working[x] & left)))
        left -= pairs(chosen[-1])
    chosen += [next(x for x in everything if refusals(x, refused) == [y]) for y in refused]
    assert set().union(*map(pairs, chosen)) == set().union(*map(pairs, everything))
    return chosen


def leaves(value):
    """The numbers and texts within nested lists and dictionaries."""
    if not isinstance(value, dict | list):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [x for item in items for x in leaves(item)]
