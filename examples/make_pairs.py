"""Writes train.tsv and test.tsv for a made-up task. No input is in both."""

import argparse
import datetime
import random
from collections.abc import Iterator
from pathlib import Path

FORMS = ["%B %d, %Y", "%d %B %Y", "%A, %b %d %Y", "%d.%m.%Y"]


def dates(draws: random.Random) -> Iterator[tuple[str, str]]:
    for days in draws.sample(range(36_500), 4000):
        day = datetime.date(1950, 1, 1) + datetime.timedelta(days)
        yield f"date: {day.strftime(draws.choice(FORMS))}", day.isoformat()


def reversals(draws: random.Random) -> Iterator[tuple[str, str]]:
    texts = ("".join(draws.choices("abcdefghij", k=draws.randint(3, 12))) for _ in range(100_000))
    return ((text, text[::-1]) for text in dict.fromkeys(texts))


def main() -> None:
    tasks = {"dates": dates, "reversals": reversals}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held_out", type=int, default=100, help="pairs in test.tsv")
    options = parser.parse_args()

    lines = [f"{given}\t{wanted}\n" for given, wanted in tasks[options.task](random.Random(0))]
    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "test.tsv").write_text("".join(lines[: options.held_out]))
    (options.folder / "train.tsv").write_text("".join(lines[options.held_out :]))


if __name__ == "__main__":
    main()
