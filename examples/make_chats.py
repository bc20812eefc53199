"""Writes train.jsonl and test.jsonl for a made-up task of post-training. No prompt is in both."""

import argparse
import itertools
import json
import random
from pathlib import Path

Records = list[dict]

NAMES = "Anna Ben Carla David Emma Farid Grace Hugo Iris Jonas Kim Lena Marco Nina Omar Paula"
CITIES = "Paris Rome Oslo Lima Cairo Tokyo Berlin Dublin Madrid Sydney Boston Vienna Lisbon Delhi"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
TRIPS = ["{name} flies to {city} on {day}.", "On {day}, {name} will be in {city}."]
ANIMALS = """cat dog horse cow pig goat duck mouse rabbit sheep fox wolf bear lion tiger frog snake
    deer monkey rat bee crab shark whale turtle chicken camel spider squirrel dolphin puppy"""
THINGS = """lamp chair table desk spoon fork knife clock phone bed door cup plate book pen bag hat
    coat shoe car bike boat radio mirror hammer bottle brush ladder blanket camera carpet"""


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def assistant(text: str) -> list[dict]:
    return [{"role": "assistant", "content": text}]


def trips(draws: random.Random) -> tuple[Records, Records]:
    """Conversations whose replies are JSON. The test's names and cities are new."""

    def records(names: list[str], cities: list[str], count: int) -> Records:
        choices = draws.sample(list(itertools.product(names, cities, DAYS.split())), count)
        facts = [dict(zip(["name", "city", "day"], choice, strict=True)) for choice in choices]
        return [
            {"messages": user(draws.choice(TRIPS).format(**x)) + assistant(json.dumps(x))}
            for x in facts
        ]

    names, cities = NAMES.split(), CITIES.split()
    return records(names[4:], cities[4:], 400), records(names[:4], cities[:4], 32)


def pets(draws: random.Random) -> tuple[Records, Records]:
    """Preferences for an animal over a thing, each of one token. The test's nouns are new."""

    def records(animals: list[str], things: list[str]) -> Records:
        return [
            {
                "prompt": user("A {} or a {}?".format(*draws.sample([animal, thing], 2))),
                "chosen": assistant(f"A {animal}."),
                "rejected": assistant(f"A {thing}."),
            }
            for animal, thing in itertools.product(animals, things)
        ]

    animals, things = (draws.sample(x.split(), len(x.split())) for x in (ANIMALS, THINGS))
    return records(animals[8:], things[8:]), records(animals[:8], things[:8])


def digits(draws: random.Random) -> tuple[Records, Records]:
    """Prompts for the largest of three digits. The `completion` is a digit drawn at random."""
    prompts = draws.sample([f"{number:03}" for number in range(1000)], 1000)
    records = [
        {"prompt": f"{x}=", "completion": str(draws.randrange(10)), "answer": max(x)}
        for x in prompts
    ]
    return records[200:], records[:200]


def main() -> None:
    tasks = {"trips": trips, "pets": pets, "digits": digits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    for name, records in zip(["train", "test"], tasks[options.task](random.Random(0)), strict=True):
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (options.folder / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
