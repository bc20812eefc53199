"""The names that gin files can use. Saved configurations hold them, so they are for good."""

from collections.abc import Callable
from dataclasses import dataclass

import gin

from mtf_lib.checkpoint.writing import Retention
from mtf_lib.core.errors import UserError, check_count
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.data.settings import Data
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.tasks import Task
from mtf_lib.jobs.steps import Update
from mtf_lib.jobs.training import Training
from mtf_lib.layers.attention import CrossAttention, SelfAttention
from mtf_lib.layers.compressed_attention import CompressedAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.local_attention import LocalAttention
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.relative import RelativePositions
from mtf_lib.layers.rotary import Rotary
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.denoiser import Denoiser, MaskNoise, ModelNoise, ZipfNoise
from mtf_lib.models.encoder import Encoder
from mtf_lib.models.encoder_decoder import EncoderDecoder
from mtf_lib.models.language_model import LanguageModel, PrefixLanguageModel
from mtf_lib.models.transformer import Transformer
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.expert_choice import ExpertChoice
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch, SwitchByPriority
from mtf_lib.moe.routers.top_n import TopN
from mtf_lib.moe.routers.two_level import TwoLevel
from mtf_lib.moe.routers.vq import VQ
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.schedules import Schedule
from mtf_lib.optim.sgd import SGD

# A script may set these for any model, so one that a model does not use is no mistake.
STANDARD_MACROS = frozenset(
    {
        "activation",
        "activation_dtype",
        "batch_size",
        "d_ff",
        "d_kv",
        "d_model",
        "dropout_rate",
        "expert_hidden_size",
        "gated",
        "learning_rate",
        "num_experts",
        "num_heads",
        "num_layers",
        "sequence_length",
        "target_length",
        "warmup_steps",
    }
)


@dataclass(frozen=True)
class Run:
    """The model, and where it runs.

    Attributes:
        model: Called with `vocab_size`, so bind it without parentheses: `@LanguageModel`.
        mesh: None puts the devices at hand along the axis `batch`.
    """

    model: Callable[..., Transformer] | None = None
    seed: int = 0
    mesh: str | None = None
    layout: str = DEFAULT_LAYOUT

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0)
        if not callable(self.model):
            raise UserError(f"Run.model must be like @LanguageModel, not {self.model!r}.")


_SETTINGS = (Run, Data, Task, SpanCorruption, Training, Update, Retention)
_MODELS = (LanguageModel, PrefixLanguageModel, EncoderDecoder, Encoder, Denoiser)
_ATTENTION = (SelfAttention, CrossAttention, LocalAttention, CompressedAttention)
_LAYERS = (Stack, Block, FeedForward, MixtureOfExperts, Experts, RMSNorm, LayerNorm)
_MODEL_PARTS = (Rotary, RelativePositions, MaskNoise, ZipfNoise, ModelNoise)
_ROUTERS = (
    TopN,
    Switch,
    SwitchByPriority,
    NoTokenLeftBehind,
    ExpertChoice,
    NoisyTopK,
    VQ,
    TwoLevel,
)
_UPDATE_PARTS = (Adafactor, AdamW, SGD, Schedule, SkipSteps)

CONFIGURABLES = {
    cls.__name__: gin.external_configurable(cls, module="mtf_lib")
    for cls in (
        *_SETTINGS,
        *_MODELS,
        *_ATTENTION,
        *_LAYERS,
        *_MODEL_PARTS,
        *_ROUTERS,
        *_UPDATE_PARTS,
    )
}
