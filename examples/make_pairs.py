"""Writes train.tsv and test.tsv for a made-up task. No input is in both."""

import argparse
import datetime
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

FORMS = ["%B %d, %Y", "%d %B %Y", "%A, %b %d %Y", "%d.%m.%Y"]
NAMES = "Anna Ben Carla David Emma"
UNITS = (
    "one=ein two=zwei three=drei four=vier five=fünf six=sechs seven=sieben eight=acht nine=neun"
)
TENS = """twenty=zwanzig thirty=dreißig forty=vierzig fifty=fünfzig sixty=sechzig seventy=siebzig
    eighty=achtzig ninety=neunzig"""
VERBS = "bought=gekauft sold=verkauft found=gefunden lost=verloren"
COLOURS = "red=rote green=grüne blue=blaue yellow=gelbe"
GOODS = "apples=Äpfel books=Bücher cups=Tassen chairs=Stühle lamps=Lampen"


def dates(draws: random.Random) -> Iterator[tuple[str, str]]:
    for days in draws.sample(range(36_500), 4000):
        day = datetime.date(1950, 1, 1) + datetime.timedelta(days)
        yield f"date: {day.strftime(draws.choice(FORMS))}", day.isoformat()


def reversals(draws: random.Random) -> Iterator[tuple[str, str]]:
    texts = ("".join(draws.choices("abcdefghij", k=draws.randint(3, 12))) for _ in range(100_000))
    return ((text, text[::-1]) for text in dict.fromkeys(texts))


def _number(number: int) -> tuple[str, str]:
    """One from 21 to 99, in English and in German, which says the units first."""
    tens, units = divmod(number, 10)
    english_tens, german_tens = TENS.split()[tens - 2].split("=")
    if not units:
        return english_tens, german_tens
    english_units, german_units = UNITS.split()[units - 1].split("=")
    return f"{english_tens}-{english_units}", f"{german_units}und{german_tens}"


def shopping(draws: random.Random) -> Iterator[tuple[str, str]]:
    """English sentences and their German, whose verb comes last."""
    words = ([x.split("=") for x in group.split()] for group in (VERBS, COLOURS, GOODS))
    choices = list(itertools.product(NAMES.split(), range(21, 100), *words))
    for name, count, verb, colour, goods in draws.sample(choices, 10_000):
        english, german = _number(count)
        yield (
            f"{name} has {verb[0]} {english} {colour[0]} {goods[0]}.",
            f"{name} hat {german} {colour[1]} {goods[1]} {verb[1]}.",
        )


def main() -> None:
    tasks = {"dates": dates, "reversals": reversals, "shopping": shopping}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held_out", type=int, default=100, help="pairs in test.tsv")
    options = parser.parse_args()

    lines = [f"{given}\t{wanted}\n" for given, wanted in tasks[options.task](random.Random(0))]
    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "test.tsv").write_text("".join(lines[: options.held_out]), "utf-8")
    (options.folder / "train.tsv").write_text("".join(lines[options.held_out :]), "utf-8")


if __name__ == "__main__":
    main()
