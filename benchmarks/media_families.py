"""Trains a small model of each family of speech, video, questions and play, and measures it.

python benchmarks/media_families.py [NAME ...] [--keep DIR] [--gin_param BINDING ...]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import as_the_command  # noqa: F401
import media_tasks as tasks
import numpy as np
from learning import mtf
from PIL import Image

Figures = dict[str, float]
DECAY = (
    "warmup_steps=30 Schedule.factors='linear_warmup*linear_decay' Schedule.decay_fraction=0.5 "
    "Training.pictures=0"
)


@dataclass(frozen=True)
class Job:
    """A folder to work in, and bindings that go over a check's own."""

    folder: Path
    more: list[str]

    def flags(self, name: str = "run") -> list[str]:
        return [f"--model_dir={self.folder / name}", "--mesh=batch:1"]

    def train(self, model: str, steps: int, bindings: str, *flags: str, name: str = "run") -> None:
        settings = [
            f"Training.steps={steps}",
            "Training.eval_every=0",
            *bindings.split(),
            *self.more,
        ]
        given = [f"--gin_file=models/{model}.gin"] if model else []
        mtf("train", *self.flags(name), *given, *flags, *(f"--gin_param={x}" for x in settings))

    def evaluate(self, data: object, *flags: str, name: str = "run") -> Figures:
        return json.loads(mtf("eval", *self.flags(name), f"--data={data}", *flags))

    def play(self, *flags: str, name: str = "run") -> float:
        return json.loads(mtf("play", *self.flags(name), "--episodes=100", *flags))["reward"]


def tones(steps: int, bindings: str, job: Job) -> Figures:
    train, held_out = (tasks.write_tones(job.folder, *x) for x in (("train", 4000), ("test", 200)))
    small = (
        "d_model=64 d_ff=128 num_heads=2 d_kv=32 num_layers=2 decoder/Stack.num_layers=1 "
        "dropout_rate=0.0 feed_forward_window=3 max_frames=96 sequence_length=8 batch_size=16 "
        "SpeechTransformer.channels=8 SpeechTransformer.bands=24"
    )
    job.train("transformer_librispeech", steps, f"{DECAY} {small} {bindings}", f"--data={train}")
    return {"wer": job.evaluate(held_out)["word_error_rate"]}


def whisper(job: Job) -> Figures:
    train = tasks.write_made_up_words(job.folder, "train", 96)
    held_out = tasks.write_made_up_words(job.folder, "held_out", 24)
    mtf("import", "--from=openai/whisper-tiny", f"--model_dir={job.folder}/imported")
    bindings = "batch_size=2 sequence_length=24 Whisper.language='en'"
    before = job.evaluate(
        held_out, *(f"--gin_param={x}" for x in bindings.split()), name="imported"
    )
    flags = f"--init_from={job.folder}/imported", f"--data={train}"
    job.train("", 48, f"{bindings} learning_rate=0.0001", *flags)
    return {"wer": job.evaluate(held_out)["word_error_rate"], "before": before["word_error_rate"]}


VIDEO = f"{DECAY} image_size=16 colors=1 batch_size=8 learning_rate=0.003 sampling_steps=100000"


def moving_square(model: str, steps: int, bindings: str, job: Job) -> Figures:
    settings = f"{VIDEO} input_frames=2 output_frames=1 {bindings}"
    job.train(f"next_frame_{model}", steps, settings, "--data=generated:moving_square")
    found = job.evaluate("generated:moving_square@validation")
    # A few perfect frames would carry a mean of decibels.
    found["psnr_of_mean_error"] = -10 * np.log10(max(found["squared_error"], 1e-6))
    names = "psnr", "psnr_of_mean_error", "psnr_of_copying", "ssim", "bits_per_dim"
    return {name: found[name] for name in names if name in found}


def futures(model: str, steps: int, bindings: str, job: Job) -> Figures:
    """Of a square's 8 directions, how many are among 100 samples from one frame."""
    settings = f"{VIDEO} input_frames=1 output_frames=1 {bindings}"
    job.train(f"next_frame_{model}", steps, settings, "--data=generated:stochastic_square")
    flags = "--input=generated:stochastic_square", "--num_images=100"
    directions = []
    for path in mtf("sample", *job.flags(), *flags).splitlines():
        with Image.open(path) as film:
            first = np.array(film.convert("L")) > 127
            film.seek(film.n_frames - 1)
            last = np.array(film.convert("L")) > 127
        moves = [(down, across) for down in (-2, 0, 2) for across in (-2, 0, 2) if down or across]
        directions += [x for x in moves if np.array_equal(np.roll(first, x, (0, 1)), last)]
    return {"directions": len(set(directions)), "real_futures": len(directions) / 100}


def steering(job: Job) -> Figures:
    settings = f"{VIDEO} {BASIC} input_frames=1 num_actions=8 reward_classes=2"
    job.train("next_frame_basic_deterministic", 1000, settings, "--data=generated:steered_square")
    found = job.evaluate("generated:steered_square@validation")
    return {name: found[name] for name in ("psnr", "psnr_of_copying", "reward_accuracy")}


def questions(model: str, steps: int, job: Job) -> Figures:
    small = f"{DECAY} image_size=16 batch_size=32"
    shapes = f"--data={tasks.write_single_shapes(job.folder)}"
    resnet = f"{small} ResNet.stage_blocks=[1,1] ResNet.stage_filters=[16,32]"
    job.train("resnet_small", 300, resnet, shapes, name="resnet")
    small += f" image_model='{job.folder}/resnet' d_model=32 d_ff=64 dropout_rate=0.0"
    small += " sequence_length=16 learning_rate=0.005"
    small += " num_layers=2 num_heads=2 d_kv=16" * (model == "self_attention")
    train = tasks.write_questions(job.folder, "train", 6000)
    job.train(f"vqa_{model}", steps, small, f"--data={train}")
    tables = (tasks.write_questions(job.folder, "test", 500, x) for x in (False, True))
    right, shuffled = (job.evaluate(table)["accuracy"] for table in tables)
    return {"accuracy": right, "shuffled": shuffled}


def control(game: str, objective: str, steps: int, bindings: str, seeds: int, job: Job) -> Figures:
    """The score of each seed's policy, and of one that acts at random."""
    figures = {}
    for seed in range(seeds):
        flags = f"--environment={game}", f"--objective={objective}", f"--seed={seed}"
        settings = f"Environment.eval_episodes=0 {bindings}"
        job.train("feed_forward_categorical_policy", steps, settings, *flags, name=f"{seed}")
        figures[f"seed {seed}"] = job.play(name=f"{seed}")
    return figures | {"random": job.play("--temperature=1e6", name="0")}


CATCH = (
    "Environment.eval_episodes=0 Environment.frame_stack=1 Policy.convolutions=[] "
    "Policy.units=[128,128] batch_size=16 learning_rate=0.002"
)
CATCH_FRAMES = 1536


def catch(job: Job) -> Figures:
    """SimPLe and PPO, with as many real frames. PPO gets the best of several settings."""
    model, game = "feed_forward_cnn_small_categorical_policy", "--environment=mtf/Catch-v0"
    simple = (
        f"{CATCH} d_model=16 halvings=2 BasicNextFrame.latent=None SimPLe.clips=2 "
        f"SimPLe.round_frames={CATCH_FRAMES // 3} SimPLe.round_steps=600 SimPLe.warmup_steps=600 "
        "SimPLe.rollout=16 SimPLe.epochs=4 SimPLe.minibatches=1 SimPLe.clip=0.2"
    )
    job.train(model, 1800, simple, game, "--objective=simple")
    figures = {"simple": job.play(), "planner": job.play("--gin_param=SimPLe.planning_steps=4")}
    for frames, choices in (CATCH_FRAMES, (4, 16, 64)), (CATCH_FRAMES * 16, (4,)):
        scores = []
        for epochs in choices:
            name = f"ppo {frames} {epochs}"
            settings = f"{CATCH} PPO.rollout=16 PPO.epochs={epochs} PPO.clip=0.2"
            job.train(model, frames // 256 * epochs, settings, game, name=name)
            scores.append(job.play(name=name))
        figures[f"ppo at {frames}"] = max(scores)
    return figures | {"random": job.play("--temperature=1e6")}


BASIC = "d_model=16 halvings=2 BasicNextFrame.middle_layers=1"
GAUSSIAN = "GaussianLatent.channels=8 GaussianLatent.noise_steps=0 GaussianLatent.free_steps=200"
BITS = (
    "DiscreteLatent.size=8 DiscreteLatent.group_size=4 DiscreteLatent.channels=8 "
    "DiscreteLatent.units=32 DiscreteLatent.warmup_steps=300"
)
CELLS = "{0}.channels=[8,8,16,16,16,16,8] {0}.cell_window=3 {0}.num_kernels=2"
SAVP = f"{GAUSSIAN} {CELLS.format('SAVP')} SAVP.critic_channels=4"
CODER = "FrameCoder.size=32 FrameCoder.channels=16 FrameCoder.halvings=2"
VIDEO_MODELS = {
    "basic_deterministic": BASIC,
    "basic_stochastic": f"{BASIC} {GAUSSIAN} GaussianLatent.size=4",
    "basic_stochastic_discrete": f"{BASIC} {BITS}",
    "basic_recurrent": f"{BASIC} {BITS} ConvLSTM.channels=8 ConvLSTM.window=3",
    "sv2p": f"{GAUSSIAN} {CELLS.format('SV2P')}",
    "savp": SAVP,
    "savp_squared": f"{SAVP} SAVP.error='squared'",
    "emily": f"{CODER} Emily.units=64 Emily.latent_size=4 Emily.kl_weight=0.001 "
    "learning_rate=0.002",
    "epva": f"{CODER} EPVA.units=128 EPVA.warmup_steps=1000 learning_rate=0.001",
    "glow": "d_model=32 num_layers=2 VideoGlow.num_levels=1 VideoGlow.temperature=0.1 "
    "VideoGlow.pixel_levels=8",
}
LONGER = {"emily": 2000, "epva": 3000, "glow": 2000}
DQN = (
    "learning_rate=0.001 DQN.warmup_frames=1000 DQN.exploration_frames=8000 "
    "DQN.target_period=100 DQN.samples=16"
)
PENDULUM = "Environment.reward_scale=0.1 PPO.discount=0.95 PPO.entropy_weight=0.0 PPO.minibatches=2"
CHECKS: dict[str, Callable[[Job], Figures]] = {
    "tones": partial(tones, 1200, "learning_rate=0.001 warmup_steps=100"),
    "tones_ctc": partial(tones, 500, "ctc_weight=1.0 learning_rate=0.003"),
    "whisper": whisper,
    **{
        name: partial(moving_square, name.removesuffix("_squared"), LONGER.get(name, 800), x)
        for name, x in VIDEO_MODELS.items()
    },
    **{
        f"futures_{name}": partial(futures, name, 600, VIDEO_MODELS[name])
        for name in ("basic_deterministic", "basic_stochastic", "basic_stochastic_discrete")
    },
    "steering": steering,
    "glimpses": partial(questions, "attention_baseline", 1000),
    "self_attention": partial(questions, "self_attention", 1000),
    "ppo": partial(control, "CartPole-v1", "ppo", 1000, "", 3),
    "ppo_continuous": partial(control, "Pendulum-v1", "ppo", 3000, PENDULUM, 1),
    "dqn": partial(control, "mtf/Catch-v0", "dqn", 6000, DQN, 1),
    "simple": catch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave each check's runs here")
    parser.add_argument("--gin_param", nargs="+", default=[], metavar="BINDING")
    options = parser.parse_args()
    for name in options.names or CHECKS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True)
            results = CHECKS[name](Job(folder, options.gin_param))
        listed = ", ".join(f"{key} {value:.4g}" for key, value in results.items())
        print(f"{name}: {listed}, {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
