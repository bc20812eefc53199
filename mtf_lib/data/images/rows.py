"""Batches of images, which are decoded as they are needed."""

import bisect
import copy
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mtf_lib.data.arrangement import Example
from mtf_lib.data.images.pictures import Augmentation, centre
from mtf_lib.data.images.sources import ImageSet, Label, class_names
from mtf_lib.data.rows import HostBatch, Rows
from mtf_lib.models.form import IMAGE, LABEL, REAL, Form
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_LISTED = 5


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + ", ..." * (len(names) > _LISTED)


def _by_number(sets: Sequence[ImageSet], classes: Sequence[str], name: str) -> dict[Label, int]:
    """A number is a class's place, unless the model's classes are named by numbers."""
    numbers = map(int, classes) if all(map(str.isdecimal, classes)) else range(len(classes))
    own: dict[Label, int] = {number: place for place, number in enumerate(numbers)}
    for number in (number for x in sets for number in x.numbers if number not in own):
        raise UserError(
            f"{name} has the class {number}, but the model has {len(classes)}: {listed(classes)}."
        )
    return own


def _by_name(sets: Sequence[ImageSet], classes: Sequence[str], name: str) -> dict[Label, int]:
    """Or failing that in order, as ImageNet's folders and its descriptions are."""
    names, own = class_names(sets), dict[Label, int]((x, n) for n, x in enumerate(classes))
    if not (unknown := [x for x in names if x not in own]):
        return own
    if len(names) != len(classes) or (len(unknown) < len(names) and not classes[0].isdecimal()):
        raise UserError(
            f"{name} has classes that the model lacks: {listed(unknown)}. The model's "
            f"{len(classes)} are {listed(classes)}."
        )
    if not classes[0].isdecimal():
        log.warning("The classes of %s are taken, in order, for %s.", name, listed(classes))
    return {x: number for number, x in enumerate(names)}


class ImageRows(Rows):
    """A row is one image. The form's features say whether its label is read."""

    def __init__(
        self,
        sets: Sequence[ImageSet],
        form: Form,
        name: str,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._sets, self._form, self._name, self._augmentation = sets, form, name, augmentation
        self._starts = list(itertools.accumulate((x.size for x in sets), initial=0))
        self._kept = np.arange(self._starts[-1])
        self._labelled = any(x.name == LABEL for x in form.features)
        self._numbers = {}
        if self._labelled:
            self._numbers = _by_number(sets, form.labels, name) | _by_name(sets, form.labels, name)
        facts = [x.identity for x in sets], form.features, form.crop_share, self._numbers
        self.fingerprint = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._kept)

    def _found(self, row: int) -> tuple[ImageSet, int]:
        number = int(self._kept[row])
        place = bisect.bisect(self._starts, number) - 1
        return self._sets[place], number - self._starts[place]

    def where(self, row: int) -> str:
        images, number = self._found(row)
        return images.where(number)

    def _class_of(self, label: Label, row: int) -> np.ndarray:
        if label is None:
            raise UserError(f"{self.where(row)} has no label, which this model needs.")
        return np.asarray(self._numbers[label])

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        (images, number), (rows, columns, colors) = self._found(row), self._form.features[0].shape
        image, label = images.read(number)
        image, size = image.convert("RGB" if colors == 3 else "L"), (columns, rows)
        change = self._augmentation if draw else None
        # This generator's numbers are the same in every version of NumPy.
        draws = np.random.RandomState([*draw, row]) if change else None
        if change and draws and change.least_area < 1:
            image = change.part(image, size, draws)
        elif not (images.is_arrays and image.size == size):
            image = centre(image, size, self._form.crop_share or 1)
        if change and draws:
            image = change.moved(image, draws)
        example = {IMAGE: np.asarray(image).reshape(rows, columns, colors)}
        yield example | ({LABEL: self._class_of(label, row)} if self._labelled else {})

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        batch = {x.name: np.zeros((batch_size, *x.shape), x.dtype) for x in self._form.of_a_row(1)}

        def fill(place: int) -> None:
            (example,) = rows[place]
            for name, value in {**example, REAL: True}.items():
                batch[name][place] = value

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, rows))
        return batch

    def holding_out(self, share: float) -> tuple["ImageRows", "ImageRows"]:
        """A fixed random share, since folders come class by class."""
        cut, order = int(len(self) * (1 - share)), np.random.RandomState(0).permutation(len(self))
        if not 0 < cut < len(self):
            raise UserError(f"{self._name} has {len(self)} images, too few to hold out {share}.")
        kept, held = copy.copy(self), copy.copy(self)
        for rows, part, name in (kept, order[:cut], "kept"), (held, order[cut:], "held"):
            rows._kept = np.sort(part)  # noqa: SLF001  # noqa: SLF001
            rows.fingerprint = f"{self.fingerprint}-{name}-{cut}"
        return kept, held
