"""Tiny models of speech, video, questions and play, as gin files and bindings, and their data."""

import numpy as np
from PIL import Image

from tests.commands import mtf

_ALL = "batch_size=4 warmup_steps=1 learning_rate=0.003"
_BLOCKS = "d_model=8 d_ff=8 num_heads=2 d_kv=4 num_layers=1 sequence_length=8 dropout_rate=0.1"
_VIDEO = "image_size=8 colors=1 input_frames=2 output_frames=2 sampling_steps=4 num_actions=8"
_BASIC = f"{_VIDEO} reward_classes=2 d_model=4 halvings=2 BasicNextFrame.middle_layers=1"
_GAUSSIAN = "GaussianLatent.channels=2 GaussianLatent.noise_steps=1 GaussianLatent.free_steps=1"
_BITS = "DiscreteLatent.size=4 DiscreteLatent.group_size=2 DiscreteLatent.units=4 "
_BITS += "DiscreteLatent.channels=2 DiscreteLatent.warmup_steps=4"
_CODER = "FrameCoder.size=4 FrameCoder.channels=2 FrameCoder.halvings=2"
_CELLS = "{0}.channels=[2,2,2,2,2,2,2] {0}.cell_window=3 {0}.num_kernels=2"
_SPEECH = f"{_BLOCKS} decoder/Stack.num_layers=1"

SPEECH = {
    "transformer_librispeech": f"{_SPEECH} max_frames=32 SpeechTransformer.channels=2 "
    "SpeechTransformer.bands=8 feed_forward_window=3 ctc_weight=0.3",
    "whisper": f"{_SPEECH} Whisper.max_frames=32 Whisper.bands=8 Whisper.prompt_ids=[9] "
    "Whisper.language_ids={'en':7,'de':8}",
}
VIDEO = {
    "next_frame_basic_deterministic": _BASIC,
    "next_frame_basic_stochastic": f"{_BASIC} {_GAUSSIAN}",
    "next_frame_basic_stochastic_discrete": f"{_BASIC} {_BITS}",
    "next_frame_basic_recurrent": f"{_BASIC} {_BITS} ConvLSTM.channels=2 ConvLSTM.window=3",
    "next_frame_sv2p": f"{_VIDEO} reward_classes=2 {_GAUSSIAN} {_CELLS.format('SV2P')}",
    "next_frame_savp": f"{_VIDEO} {_GAUSSIAN} {_CELLS.format('SAVP')} SAVP.critic_channels=2",
    "next_frame_emily": f"{_VIDEO} {_CODER} Emily.units=4 Emily.latent_size=2",
    "next_frame_epva": f"{_VIDEO} {_CODER} EPVA.units=4 EPVA.warmup_steps=2",
    "next_frame_glow": f"{_VIDEO} d_model=4 num_layers=1 VideoGlow.num_levels=2",
}
QUESTIONS = dict.fromkeys(["vqa_attention_baseline", "vqa_self_attention"], _BLOCKS)
POLICIES = {
    "feed_forward_categorical_policy": "Policy.units=[8,8] Environment.eval_episodes=3",
    "feed_forward_cnn_small_categorical_policy": "Policy.units=[8] Environment.eval_episodes=3 "
    "Policy.convolutions=[(4,3,2)] Environment.frame_stack=2",
}
TINY = SPEECH | VIDEO | QUESTIONS | POLICIES | {"nas_seq2_seq": f"{_BLOCKS} learning_rate=0.1"}
PLAY = {
    "ppo": "PPO.rollout=12 PPO.epochs=2 PPO.minibatches=2",
    "dqn": "DQN.warmup_frames=40 DQN.exploration_frames=16 DQN.target_period=3 DQN.replay_size=48",
    "simple": f"{_BITS} d_model=4 halvings=2 SimPLe.rollout=4 SimPLe.epochs=2 SimPLe.minibatches=2 "
    "SimPLe.round_steps=4 SimPLe.round_frames=40 SimPLe.warmup_steps=2 SimPLe.planning_steps=2",
}


def bindings(name, more=""):
    return f"{_ALL} {TINY[name]} {more}".split()


def arguments(name, run, *flags, more=""):
    usual = f"--model_dir={run}", "--steps=4", "--log_every=1", "--mesh=batch:1"
    settings = (f"--gin_param={x}" for x in bindings(name, more))
    return ["train", *usual, f"--gin_file=models/{name}.gin", *settings, *flags]


def train(name, run, *flags, more=""):
    result = mtf(*arguments(name, run, *flags, more=more))
    assert result.status == 0 and "No gradient" not in result.err, result.err
    return run


def tone(seconds, hertz=440, rate=16_000):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_speech(folder):
    import soundfile

    noise = np.random.default_rng(0).normal(scale=0.01, size=16_000)
    lines = ["path,text"]
    for number, text in enumerate(["a", "bb", "abc", "c a", "b"]):
        samples = tone(0.2 + 0.02 * number, 300 * (number + 1))
        soundfile.write(folder / f"{number}.wav", samples + noise[: len(samples)], 16_000)
        lines.append(f"{number}.wav,{text}")
    (folder / "speech.csv").write_text("\n".join(lines) + "\n")
    return folder / "speech.csv"


def write_clips(folder):
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(5, 4, 8, 8, 1), dtype=np.uint8)
    actions, rewards = random.integers(8, size=(5, 4)), random.integers(2, size=(5, 4))
    np.savez(folder / "clips.npz", frames=frames, actions=actions, rewards=rewards)
    return folder / "clips.npz"


def write_questions(folder):
    lines = ["image,question,answers"]
    for number, colour in enumerate(["red", "green", "blue", "red", "blue"]):
        Image.new("RGB", (9, 12), colour).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{'hue?' if number % 2 else 'colour?'},{colour}|{colour}|dark")
    (folder / "questions.csv").write_text("\n".join(lines) + "\n")
    return folder / "questions.csv"
