"""The made-up tasks behind `generated:NAME`. Each turns random bytes into an input and a target."""

import math
import operator
import string
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

_LETTERS = string.ascii_lowercase[:16]
_SHIFT = 5
_KEY = 1, 3, 5
_FORECAST = 4


class Draw(NamedTuple):
    """Some random `data`, for strings of from `least` to `most` symbols."""

    data: bytes
    least: int
    most: int

    def string(self, alphabet: str) -> str:
        """The first byte sets its length, and each other a symbol."""
        count = self.least + self.data[0] % (self.most - self.least + 1)
        return "".join(alphabet[byte % len(alphabet)] for byte in self.data[1 : count + 1])

    def halves(self) -> tuple["Draw", "Draw"]:
        """Two that are independent."""
        middle = len(self.data) // 2
        return self._replace(data=self.data[:middle]), self._replace(data=self.data[middle:])


class ToyTask(NamedTuple):
    """How to make a pair, and the usual lengths of its strings or numbers."""

    make: Callable[[Draw], tuple[str, str]]
    least: int
    most: int


def _of_letters(change: Callable[[str], str], draw: Draw) -> tuple[str, str]:
    letters = draw.string(_LETTERS)
    return letters, change(letters)


def _enciphered(key: tuple[int, ...], letters: str) -> str:
    """Each letter moved on by the next number of the key, which repeats."""
    moved = (_LETTERS.index(x) + key[place % len(key)] for place, x in enumerate(letters))
    return "".join(_LETTERS[number % len(_LETTERS)] for number in moved)


def _decimal(sign: str, draw: Draw) -> tuple[str, str]:
    first, second = (int(half.string(string.digits)) for half in draw.halves())
    return f"{first}{sign}{second}", str(_OPERATIONS[sign](first, second))


def _binary(sign: str, draw: Draw) -> tuple[str, str]:
    """Two numbers of equally many bits and their result, each with its lowest bit first."""
    one, other = draw.halves()
    first = one.string("01")
    second = other._replace(least=len(first), most=len(first)).string("01")
    result = _OPERATIONS[sign](int(first[::-1], 2), int(second[::-1], 2))
    return f"{first}{sign}{second}", f"{result:b}"[::-1]


def _algebra(draw: Draw) -> tuple[str, str]:
    """An equation in x, such as `((x+a)*b)=y`, and its solution, `((y/b)-a)`."""
    names, signs = draw.halves()
    terms = names.string(_LETTERS)
    steps = list(
        zip(signs._replace(least=len(terms), most=len(terms)).string("+-*/"), terms, strict=True)
    )
    inverse = dict(zip("+-*/", "-+/*", strict=True))
    opening = "(" * len(steps)
    applied = "".join(f"{sign}{term})" for sign, term in steps)
    undone = "".join(f"{inverse[sign]}{term})" for sign, term in reversed(steps))
    return f"{opening}x{applied}=y", f"{opening}y{undone}"


def _time_series(draw: Draw) -> tuple[str, str]:
    """A sine wave of random period and phase in 16 levels, and its next four values."""
    count = len(draw.string(_LETTERS))
    period = 4 + draw.data[1] / 16
    phase = draw.data[2] / 256
    wave = (math.sin(2 * math.pi * (time / period + phase)) for time in range(count + _FORECAST))
    levels = "".join(_LETTERS[int((value + 1) * 7.99)] for value in wave)
    return levels[:count], levels[count:]


_OPERATIONS = {"+": operator.add, "*": operator.mul}
TASKS = {
    "copy": ToyTask(partial(_of_letters, str), 3, 20),
    "reverse": ToyTask(partial(_of_letters, lambda letters: letters[::-1]), 3, 20),
    "sort": ToyTask(partial(_of_letters, lambda letters: "".join(sorted(letters))), 3, 20),
    "shift": ToyTask(partial(_of_letters, partial(_enciphered, (_SHIFT,))), 3, 20),
    "vigenere": ToyTask(partial(_of_letters, partial(_enciphered, _KEY)), 3, 20),
    "addition": ToyTask(partial(_decimal, "+"), 1, 5),
    "multiplication": ToyTask(partial(_decimal, "*"), 1, 5),
    "binary_addition": ToyTask(partial(_binary, "+"), 1, 10),
    "binary_multiplication": ToyTask(partial(_binary, "*"), 1, 10),
    "algebra": ToyTask(_algebra, 1, 5),
    "time_series": ToyTask(_time_series, 12, 20),
}
