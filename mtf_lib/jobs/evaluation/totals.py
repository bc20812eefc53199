"""Adding up what an evaluation step gives, over many batches."""

from collections import Counter, defaultdict

import numpy as np

from mtf_lib.runners.base import Arrays


class Totals:
    """The sums of an objective's averaged metrics, and the values of its gathered ones, so far."""

    def __init__(self) -> None:
        self._sums = Counter[str]()
        self._gathered: dict[str, list[np.ndarray]] = defaultdict(list)
        self._distinct: dict[str, set[int]] = defaultdict(set)

    def add(self, outputs: Arrays) -> None:
        """Takes in one batch: `NAME/total` and `NAME/count`, or `NAME/values` and `NAME/mask`."""
        for key, value in outputs.items():
            name, _, part = key.rpartition("/")
            if part == "values":
                self._gathered[name].append(value[outputs[f"{name}/mask"] != 0])
            elif part == "distinct":
                self._distinct[name].update(value[outputs[f"{name}/mask"] != 0].tolist())
            elif part != "mask":
                self._sums[key] += float(value)  # type: ignore[assignment]

    def count(self, name: str) -> int:
        """How many things the metric of that name is an average over."""
        return int(self._sums[f"{name}/count"])

    def means(self, names: list[str]) -> dict[str, float]:
        """The averages of these metrics. One over nothing is 0."""
        sums = self._sums
        return {name: sums[f"{name}/total"] / (sums[f"{name}/count"] or 1) for name in names}

    @property
    def gathered(self) -> dict[str, np.ndarray]:
        """All the values of each gathered metric, in the order of the data."""
        return {name: np.concatenate(parts) for name, parts in self._gathered.items()}

    @property
    def distinct(self) -> dict[str, int]:
        """For each figure that counts different values, how many there have been."""
        return {name: len(values) for name, values in self._distinct.items()}
