import math
from fractions import Fraction

import numpy as np
import pytest

from mtf_lib.data.readers import generated
from mtf_lib.data.readers.sources import open_source
from mtf_lib.system.errors import UserError

ANSWERS = {
    "copy": str,
    "reverse": lambda text: text[::-1],
    "addition": lambda text: str(sum(map(int, text.split("+")))),
    "multiplication": lambda text: str(math.prod(map(int, text.split("*")))),
    "sort": lambda text: "".join(sorted(text)),
    "shift": lambda text: text.translate(str.maketrans("abcdefghijklmnop", "fghijklmnopabcde")),
    "vigenere": lambda text: "".join(
        chr(97 + (ord(x) - 97 + 1 + n % 3 * 2) % 16) for n, x in enumerate(text)
    ),
    "binary_addition": lambda text: bin(sum(int(x[::-1], 2) for x in text.split("+")))[:1:-1],
    "binary_multiplication": lambda text: bin(math.prod(int(x[::-1], 2) for x in text.split("*")))[
        :1:-1
    ],
}


@pytest.mark.parametrize("task", ANSWERS)
def test_the_pairs_are_right_and_the_splits_are_apart(task, monkeypatch):
    monkeypatch.setitem(generated.SIZES, "train", 5000)
    train, held = (
        {x.inputs: x.targets for x in open_source([f"generated:{task}"], split).examples()}
        for split in ("train", "validation")
    )
    assert len(held) > 300 and not train.keys() & held.keys()
    assert all(ANSWERS[task](given) == wanted for given, wanted in (train | held).items())


def test_a_wrong_name_is_explained():
    with pytest.raises(UserError, match="Did you mean 'reverse'"):
        open_source(["generated:revers"])


def pairs_of(pattern):
    return [(x.inputs, x.targets) for x in open_source([f"generated:{pattern}"]).examples()]


def test_the_pairs_that_runs_resume_by_stay_the_same():
    assert pairs_of("reverse@validation")[0] == ("elkjbapc", "cpabjkle")
    assert pairs_of("addition@validation")[0] == ("976+4", "980")


def test_lengths_can_be_chosen():
    assert {len(x) for x, _ in pairs_of("reverse@validation#300-302")} == {300, 301, 302}
    assert {len(x) for x, _ in pairs_of("binary_addition@validation#40")} == {81}
    with pytest.raises(UserError, match="write lengths as"):
        pairs_of("copy#9-3")
    with pytest.raises(UserError, match="too few different inputs"):
        pairs_of("binary_addition@validation#1")


def test_an_equation_is_solved_and_a_wave_goes_on():
    values = {name: Fraction(n + 2, 3) for n, name in enumerate("abcdefghijklmnopx")}
    for equation, solution in pairs_of("algebra@validation"):
        y = eval(equation.removesuffix("=y"), dict(values))
        assert eval(solution, values | {"y": y}) == values["x"]
    for start, end in pairs_of("time_series@validation"):
        # In a sine wave, two neighbours add up to a fixed multiple of the value between them.
        wave = np.array([ord(x) - 104.5 for x in start + end])
        sides, middle = wave[2:] + wave[:-2], wave[1:-1]
        assert len(end) == 4
        assert np.abs(sides - middle * (sides @ middle) / (middle @ middle)).max() < 2.5
