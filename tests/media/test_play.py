"""Reinforcement learning: formulas, episodes on any mesh, resuming, and `mtf play`."""

import io
import json
from collections import deque

import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax
from scipy.stats import norm

from mtf_lib import Trainer, UserError, parts
from mtf_lib.checkpoint.objective_state import read_state
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.compat.tensorflow import mtf as mesh
from mtf_lib.data.environments.episodes import Arena, Episode, generator
from mtf_lib.data.environments.replay import Replay
from mtf_lib.interfaces.loss import MaskedBatch
from mtf_lib.runners.choice import default_runner
from tests.commands import finish, metrics, mtf, saved_bytes, slow, spawn
from tests.families.checks import check_against
from tests.media import tiny
from tests.meshes import normal

gymnasium = pytest.importorskip("gymnasium")

DENSE, CONVOLUTIONAL = tiny.POLICIES
GAMES = {
    "ppo": (DENSE, "CartPole-v1"),
    "dqn": (CONVOLUTIONAL, "mtf/Catch-v0"),
    "simple": (CONVOLUTIONAL, "mtf/Catch-v0"),
}
only_xla = pytest.mark.skipif(default_runner() != "xla", reason="each turn restarts an Estimator")


class Corridor(gymnasium.Env):
    """Four cells. Leaving on the left earns 0.5, and on the right 1."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(4))
        return self.cell, {}

    def step(self, action):
        self.cell += {1: -1, 2: 1}[action]
        reward = {-1: 0.5, 4: 1.0}.get(self.cell, 0.0)
        return min(max(self.cell, 0), 3), reward, bool(reward), False, {}


class Unseeded(Corridor):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.random.default_rng().random(1), {}


gymnasium.register("Corridor-v0", Corridor, disable_env_checker=True)
gymnasium.register("Unseeded-v0", Unseeded, disable_env_checker=True)


def arguments(objective, run, *flags):
    name, game = GAMES[objective]
    flags = f"--objective={objective}", f"--environment={game}", "--steps=10", *flags
    return tiny.arguments(name, run, *flags, more=tiny.PLAY[objective])


def train(objective, run, *flags):
    result = mtf(*arguments(objective, run, *flags))
    assert result.status == 0, result.err
    return run


def played(run):
    return read_state(checkpoints(str(run))[-1])


@pytest.fixture(scope="module")
def cart_pole(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("play") / "run")


def dense_outputs(weights, scope, x, last):
    for layer in f"{scope}/dense_0", f"{scope}/dense_1":
        x = np.tanh(x @ weights[layer] + weights[f"{layer}_bias"])
    return x @ weights[last] + weights[f"{last}_bias"]


@pytest.mark.parametrize("game", ["CartPole-v1", slow("Pendulum-v1")])
def test_the_loss_of_ppo_follows_its_formula(game):
    model = parts.Policy(environment=parts.Environment(game), units=[6, 4], activation="tanh")
    spaces = model.environment.spaces
    seen = normal(4, 5, *spaces.observation.shape)
    old, advantage, target = (normal(4, 5, seed=n) for n in (1, 2, 3))
    old = old * 0.3 - 1
    action = (
        normal(4, 5, 1, seed=4) if spaces.are_continuous else np.int32(normal(4, 5, seed=4) > 0)
    )

    def formula(weights):
        outputs = dense_outputs(weights, "policy", seen[:, :, 0], "policy/actions")
        value = dense_outputs(weights, "value", seen[:, :, 0], "value/output")
        if spaces.are_continuous:
            gaussian = norm(outputs, np.exp(weights["policy/log_stddev"]))
            new, entropy = gaussian.logpdf(action)[..., 0], gaussian.entropy()[..., 0]
        else:
            log_p = log_softmax(outputs, -1)
            new = np.take_along_axis(log_p, action[..., None], -1)[..., 0]
            entropy = -(np.exp(log_p) * log_p).sum(-1)
        ratio = np.exp(new - old)
        surrogate = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        return np.mean(-surrogate + (value - target) ** 2 - 0.01 * entropy)

    def total(**batch):
        batch |= {"environment_steps": batch["reward"]}
        masked = MaskedBatch(batch, mesh.equal(batch["reward"], 0))
        return parts.PPO().losses(model, masked, None, {}).mean.value

    steps = {"log_probability": old, "advantage": advantage, "target": target}
    inputs = {name: ("batch _time", x) for name, x in steps.items()}
    inputs["observation"] = "batch _time _stack _features", seen
    inputs["action"] = "batch _time" + " _actions" * spaces.are_continuous, action
    inputs["reward"] = "batch", np.zeros(4, np.float32)
    check_against(formula, total, inputs, "batch:batch,d_ff:model")


@only_xla
def test_a_rollout_has_the_advantages_of_its_episodes_and_goes_on_past_a_time_limit(tmp_path):
    environment = parts.Environment("Corridor-v0", max_steps=3, eval_episodes=0)
    model = parts.Policy(environment=environment, units=[4, 4], activation="tanh")
    update = parts.Update(parts.SGD(), parts.Schedule("constant", 1e-12))
    objective = parts.PPO(rollout=30, discount=0.9, trace_decay=0.8)
    with Trainer(
        model, tmp_path, "batch:1", objective=objective, batch_size=2, update=update
    ) as trainer:
        trainer.train(None, 1)
    checkpoint = checkpoints(str(tmp_path))[-1]
    weights = {name: checkpoint.read(name) for name in checkpoint.shapes}
    values = dense_outputs(weights, "value", np.eye(4), "value/output")
    kept = {name.removeprefix("kept."): x for name, x in played(tmp_path).items()}
    cells = kept["observation"][:, :, 0].argmax(-1)
    expected = np.zeros((2, 30))
    endings = set()
    for row in range(2):
        episode = []
        for step in range(30):
            after = cells[row, step] + 2 * kept["action"][row, step] - 1
            later = {-1: 0.5, 4: 1.0}.get(after) or 0.9 * values[after]
            episode.append(step)
            for earlier in episode:
                expected[row, earlier] += 0.72 ** (step - earlier) * (
                    later - values[cells[row, step]]
                )
            if after in (-1, 4) or len(episode) == 3:
                endings.add(after in (-1, 4))
                episode = []
    assert endings == {True, False}
    np.testing.assert_allclose(kept["target"], expected + values[cells], atol=1e-5)
    np.testing.assert_allclose(
        kept["advantage"], (expected - expected.mean()) / expected.std(), atol=1e-4
    )


@only_xla
@pytest.mark.slow
def test_dqn_finds_the_values_of_value_iteration(tmp_path):
    best = np.zeros(4)
    for _ in range(50):
        around = np.array([0.5, *(0.7 * best), 1])
        expected = np.stack([around[:-2], around[2:]], axis=1)
        best = expected.max(axis=1)
    environment = parts.Environment("Corridor-v0", max_steps=4, eval_episodes=0)
    model = parts.Policy(environment=environment, units=[16, 16], activation="tanh")
    objective = parts.DQN(discount=0.7, warmup_frames=1000, target_period=50)
    update = parts.Update(parts.AdamW(), parts.Schedule("constant", 0.003))
    with Trainer(
        model, tmp_path, "batch:2,model:2", objective=objective, batch_size=4, update=update
    ) as trainer:
        trainer.train(None, 600)
        assert trainer.predict({"observation": np.eye(4)[:, None]}).tolist() == [0, 1, 1, 1]
    checkpoint = checkpoints(str(tmp_path))[-1]
    weights = {name: checkpoint.read(name) for name in checkpoint.shapes}
    found = dense_outputs(weights, "policy", np.eye(4), "policy/actions")
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_replay_gives_back_the_stacks_that_were_seen_also_once_it_is_full():
    arena = Arena(parts.Environment("mtf/Catch-v0", frame_stack=3, max_steps=5), 2, (0,))
    replay = Replay(arena.observations, capacity=40)
    recent = deque(maxlen=20)
    for step in range(60):
        before, actions = arena.observations, generator(step).randint(3, size=2)
        outcome = arena.step(actions)
        replay.add(actions, outcome, arena.observations)
        recent.append((before[1].tobytes(), actions[1], outcome.observation[1].tobytes()))
        drawn = replay.sample(1, 50, generator(step))
        found = zip(drawn["before"], drawn["actions"], drawn["after"], strict=True)
        assert {(x.tobytes(), action, y.tobytes()) for x, action, y in found} <= set(recent)
    assert len({x.tobytes() for x in drawn["before"]}) > 10


def test_an_arena_is_restored_by_playing_again_through_all_its_wrappers():
    wrapped = {
        "no_ops": 2,
        "sticky_rate": 0.4,
        "frame_skip": 2,
        "frame_stack": 2,
        "image_size": (6, 5),
    }
    settings = parts.Environment("mtf/Catch-v0", arguments={"size": 24}, **wrapped)
    arena, other = Arena(settings, 3, (1,)), Arena(settings, 3, (1,))
    for step in range(17):
        arena.step(generator(step).randint(3, size=3))
    assert other.restore(arena.state()) == []
    for step in range(20):
        actions = generator(step).randint(3, size=3)
        np.testing.assert_equal(tuple(other.step(actions)), tuple(arena.step(actions)))
    unseeded = Arena(parts.Environment("Unseeded-v0"), 2, (0,))
    assert unseeded.restore(unseeded.state()) == [0, 1]


def test_skipped_frames_end_on_the_episodes_own_last_frame():
    skipping, plain = (
        Episode(parts.Environment("Pendulum-v1", frame_skip=n, max_steps=9)) for n in (4, 1)
    )
    for episode in skipping, plain:
        episode.begin(0)
        while not episode.is_over:
            episode.step(np.ones(1))
    assert skipping.score == pytest.approx(plain.score)
    np.testing.assert_array_equal(skipping.observation, plain.observation)


@only_xla
@pytest.mark.slow
def test_a_new_run_from_a_policy_keeps_its_objective(tmp_path):
    first = train("dqn", tmp_path / "first", "--steps=1")
    result = mtf(
        "train",
        f"--model_dir={tmp_path}/new",
        f"--init_from={first}",
        "--steps=1",
        "--mesh=batch:1",
    )
    assert result.status == 0, result.err
    assert "DQN.target_period = 3" in (tmp_path / "new/config.gin").read_text()
    assert "value" in metrics(tmp_path / "new")[0]


def test_tic_tac_toe_ends_as_its_rules_say():
    episode = Episode(parts.Environment("mtf/TicTacToe-v0"))
    scores = []
    for seed in range(400):
        episode.begin(seed)
        random = generator(seed, 1)
        while not episode.is_over:
            episode.step(random.choice(np.flatnonzero(episode.instance.unwrapped.board == 0)))
        scores.append(episode.score)
    # Of all random games, the first player wins 58.5% and loses 28.8%.
    assert np.mean(scores) == pytest.approx(0.585 - 0.288, abs=0.1)


@only_xla
@pytest.mark.parametrize("objective", ["ppo", slow("dqn"), slow("simple")])
def test_episodes_are_the_same_on_a_mesh_and_after_a_resume(objective, tmp_path, request):
    whole = (
        request.getfixturevalue("cart_pole")
        if objective == "ppo"
        else train(objective, tmp_path / "whole")
    )
    train(objective, tmp_path / "resumed", "--steps=5")
    assert saved_bytes(train(objective, tmp_path / "resumed")) == saved_bytes(whole)
    split = train(objective, tmp_path / "split", "--mesh=batch:2,model:2")
    expected = played(whole)
    for name, x in played(split).items():
        if x.dtype.kind == "f" and name.startswith("kept."):
            np.testing.assert_allclose(x, expected[name], atol=1e-3)
        else:
            np.testing.assert_array_equal(x, expected[name])
    play = "play", f"--model_dir={whole}", "--episodes=8", "--temperature=0.1"
    assert (
        mtf(*play, "--mesh=batch:2,model:2").records == mtf(*play, "--mesh=batch:1").records != []
    )


@only_xla
@pytest.mark.slow
def test_episodes_are_the_same_on_one_device_on_four_and_on_two_hosts(tmp_path):
    longer = "--steps=80"
    runs = [train("ppo", tmp_path / f"{n}", longer, f"--mesh=batch:{n}") for n in (1, 4)]
    job = arguments("ppo", tmp_path / "hosts", longer, "--mesh=batch:2,model:2")
    result = finish(spawn("launch", "local", "--hosts=2", "--", *job))
    assert result.status == 0, result.err
    first, *others = map(played, [*runs, tmp_path / "hosts"])
    assert first["arena.numbers"].min() > 3
    for other in others:
        for name in "arena.numbers", "arena.actions", "kept.action", "kept.observation":
            np.testing.assert_array_equal(other[name], first[name])


@pytest.mark.slow
@pytest.mark.parametrize("objective", GAMES)
def test_it_takes_a_step_under_this_runner(objective, tmp_path, unoptimized_graphs):
    run = train(
        objective,
        tmp_path,
        "--steps=1",
        "--mesh=batch:2",
        "--gin_param=Environment.eval_episodes=0",
    )
    assert metrics(run)[0]["gradient_norm"] > 0


@only_xla
def test_play_records_episodes_that_can_be_played_again(cart_pole, tmp_path):
    play = "play", f"--model_dir={cart_pole}", "--mesh=batch:1", "--episodes=5", "--temperature=1"
    (summary,) = mtf(*play, f"--output={tmp_path}", "--films=1").records
    lines = list(map(json.loads, (tmp_path / "episodes.jsonl").read_text().splitlines()))
    assert summary["reward"] == np.mean([len(x["actions"]) for x in lines])
    assert len({x["reward"] for x in lines}) > 1
    assert Image.open(tmp_path / "000000.gif").n_frames > lines[0]["reward"] / 2
    assert mtf(*play, "--gin_param=batch_size=3").records == [summary]
    assert "already holds files" in mtf(*play, f"--output={tmp_path}").err


def test_a_person_plays_by_typing(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("4\nnine\n4\n"))
    result = mtf("play", "--interactive", "--environment=mtf/TicTacToe-v0")
    assert "from 0 to 8" in result.err
    assert json.loads(result.out.splitlines()[-1]) == {"reward": -1, "episode_length": 2}


@only_xla
def test_mistakes_are_named(cart_pole, tmp_path):
    for flags, message in [
        (["--environment=CartPol-v1"], "Did you mean"),
        (["--environment=Pendulum-v1", "--objective=dqn"], "continuous. Use PPO"),
        (["--objective=simple"], "needs pictures"),
        (["--data=a.txt"], "takes no data"),
        (["--gin_param=Environment.grey=True"], "shows no pictures"),
    ]:
        result = mtf(*arguments("ppo", tmp_path, *flags))
        assert (result.status, message in result.err) == (2, True), result.err
    assert "is for a policy" in mtf("train", f"--model_dir={tmp_path}", "--environment=x").err
    assert "use mtf play" in mtf("sample", f"--model_dir={cart_pole}").err


@only_xla
@pytest.mark.slow
def test_a_failure_in_the_middle_of_play_changes_nothing(tmp_path, monkeypatch):
    calm, step, steps = train("ppo", tmp_path / "calm"), Arena.step, iter(range(18))

    def step_for_a_while(*arguments):
        if next(steps, None) is None:
            raise UserError("The simulator is gone.")
        return step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Arena, "step", step_for_a_while)
        assert mtf(*arguments("ppo", tmp_path / "failed")).status == 2
    assert saved_bytes(train("ppo", tmp_path / "failed")) == saved_bytes(calm)
