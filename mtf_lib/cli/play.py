"""`mtf play`."""

from argparse import Namespace
from collections import defaultdict
from typing import Any

import numpy as np

from mtf_lib.cli.common import configure, loaded_run, trained_run
from mtf_lib.cli.typed import typed_lines
from mtf_lib.data.environments.episodes import Episode
from mtf_lib.data.environments.settings import Environment
from mtf_lib.data.images.pictures import as_gif
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.system import files
from mtf_lib.system.checks import check_count, check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar

MAX_EPISODES = 10**6
# A GIF is held in memory until its episode ends.
_MOST_FILMED_BYTES = 2**29


def _play_by_hand(environment: Environment, seed: int) -> None:
    """Shows the environment as text, and takes each action that is typed."""
    if environment.spaces.are_continuous:
        raise UserError(f"The actions of {environment.name} are continuous, and cannot be typed.")
    actions = list(map(str, range(environment.spaces.actions)))
    episode = Episode(environment, "ansi")
    episode.begin(seed)
    print(episode.instance.render(), flush=True)
    for line in typed_lines():
        if line.strip() not in actions:
            log.error("Type an action from 0 to %s.", actions[-1])
            continue
        episode.step(int(line))
        print(episode.instance.render(), flush=True)
        if episode.is_over:
            break
    print(as_json({"reward": episode.score, "episode_length": len(episode.actions)}), flush=True)


class _Recorder:
    """Writes the actions of every episode into a folder, and films the first few."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._films: dict[Episode, list[np.ndarray]] = defaultdict(list)
        self._lines: list[str] = []

    def watch(self, episode: Episode) -> None:
        """Takes a frame, if the episode is one of those that render."""
        film = self._films[episode]
        if episode.instance.render_mode and not (
            film and len(film) * film[0].nbytes > _MOST_FILMED_BYTES
        ):
            film.append(episode.instance.render())

    def add(self, number: int, episode: Episode) -> None:
        """Notes an episode that has ended."""
        actions = np.array(episode.actions).tolist()
        self._lines.append(
            as_json({"episode": number, "reward": episode.score, "actions": actions})
        )
        if film := self._films.pop(episode):
            if len(film) <= len(actions):
                log.warning(
                    "The film of episode %d has only its first %d frames.", number, len(film)
                )
            rate = episode.instance.metadata.get("render_fps") or 30
            files.write_atomically(f"{self._folder}/{number:06d}.gif", as_gif(film, rate))

    def close(self) -> None:
        """Writes `episodes.jsonl`."""
        files.write_atomically(f"{self._folder}/episodes.jsonl", "\n".join([*self._lines, ""]))
        log.info("The episodes are in %s", self._folder)


def run(options: Namespace) -> None:
    """Prints a policy's mean score over new episodes, as JSON."""
    check_count("--episodes", options.episodes, most=MAX_EPISODES)
    check_count("--films", options.films, least=0)
    check_number("--temperature", options.temperature)
    if options.interactive and options.environment and not options.model_dir:
        _play_by_hand(Environment(options.environment), options.seed or 0)
        return
    if options.interactive or not options.model_dir:
        raise UserError("Give a policy's --model_dir, or else --interactive and an --environment.")
    folder = options.output and files.absolute(options.output)
    if folder and files.list_folder(folder):
        raise UserError(f"{folder} already holds files. Choose a new or empty --output.")
    config = configure(options, {"Environment.name": options.environment}, trained_run(options))
    model: Any = config.any_model(config.vocabulary())
    if model.example_format.medium != "episodes":
        raise UserError(f"mtf play is for a Policy, unlike {type(model).__name__}.")
    with loaded_run(options, config) as loaded:
        loaded.load(loaded.variables_of_evaluation)
        objective: Any = loaded.objective
        recorder = _Recorder(folder) if folder and loaded.runner.hosts.is_leader else None
        if recorder:
            files.make_folder(folder)
        scores, lengths = [], []
        rows = config.data.batch_size
        for first in progress_bar(
            "Playing", iterable=range(0, options.episodes, rows), leave=False
        ):
            numbers = range(first, min(first + rows, options.episodes))
            modes = ("rgb_array" if recorder and n < options.films else None for n in numbers)
            episodes = [Episode(model.environment, mode) for mode in modes]
            watch = recorder.watch if recorder else lambda _: None
            objective.play(loaded, episodes, numbers, options.temperature, watch)
            for number, episode in zip(numbers, episodes, strict=True):
                scores.append(episode.score)
                lengths.append(len(episode.actions))
                if recorder:
                    recorder.add(number, episode)
                episode.instance.close()
        if recorder:
            recorder.close()
        figures = {"reward": np.mean(scores), "reward_deviation": np.std(scores)}
        figures |= {"least_reward": np.min(scores), "episode_length": np.mean(lengths)}
        if loaded.runner.hosts.is_leader:
            summary = {name: float(x) for name, x in figures.items()}
            print(as_json(summary | {"episodes": len(scores), "step": loaded.step}), flush=True)
