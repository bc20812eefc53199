"""The models, layers, optimizers and other settings that Python and gin share, by one name."""

from mtf_lib.checkpoint.writing import Retention
from mtf_lib.core.lora import LoRA
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.jobs.training.step import Update
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.image import BlockAttention, TileAttention
from mtf_lib.layers.attention.latent import LatentAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.long_context import LongRoPE, YaRN
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.block import Block
from mtf_lib.layers.evolved import BranchedConvolutions, ConvolutionBranch, GatedLinearUnit
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.residual import Parallel, PostNorm, PreNorm, Sandwich
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.layers.stack import Stack
from mtf_lib.layers.universal import UniversalStack
from mtf_lib.models.denoiser import Denoiser, MaskNoise, ModelNoise, ZipfNoise
from mtf_lib.models.encoder import Encoder
from mtf_lib.models.encoder_decoder import EncoderDecoder
from mtf_lib.models.image_transformer import ImageTransformer
from mtf_lib.models.language_model import LanguageModel, PrefixLanguageModel
from mtf_lib.models.masked_language_model import MaskedLanguageModel
from mtf_lib.models.resnet import ResNet
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.expert_choice import ExpertChoice
from mtf_lib.moe.routers.grouped_top_k import GroupedTopK
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch, SwitchByPriority
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routers.two_level import TwoLevel
from mtf_lib.moe.routers.vq import VQ
from mtf_lib.objectives.block_parallel import BlockParallel
from mtf_lib.objectives.distillation import Distillation
from mtf_lib.objectives.dpo import DPO
from mtf_lib.objectives.grpo import GRPO
from mtf_lib.objectives.reward_model import RewardModel
from mtf_lib.objectives.sft import SFT
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.by_pattern import ByPattern
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.muon import Muon
from mtf_lib.optim.schedules import Schedule
from mtf_lib.optim.sgd import SGD

__all__ = [
    "DPO",
    "GRPO",
    "SFT",
    "SGD",
    "VQ",
    "Adafactor",
    "AdamW",
    "Augmentation",
    "Block",
    "BlockAttention",
    "BlockParallel",
    "BranchedConvolutions",
    "ByPattern",
    "CompressedAttention",
    "ConvolutionBranch",
    "CrossAttention",
    "Denoiser",
    "Distillation",
    "Encoder",
    "EncoderDecoder",
    "ExpertChoice",
    "Experts",
    "FeedForward",
    "GatedLinearUnit",
    "GroupedTopK",
    "ImageTransformer",
    "LanguageModel",
    "LatentAttention",
    "LayerNorm",
    "LoRA",
    "LocalAttention",
    "LongRoPE",
    "MaskNoise",
    "MaskedLanguageModel",
    "MixtureOfExperts",
    "ModelNoise",
    "Muon",
    "NoTokenLeftBehind",
    "NoisyTopK",
    "Parallel",
    "PostNorm",
    "PreNorm",
    "PrefixLanguageModel",
    "RMSNorm",
    "RelativePositions",
    "ResNet",
    "Retention",
    "RewardModel",
    "Rotary",
    "Sandwich",
    "Schedule",
    "SelfAttention",
    "Sinusoids",
    "SkipSteps",
    "SpanCorruption",
    "Stack",
    "Switch",
    "SwitchByPriority",
    "TileAttention",
    "TopK",
    "TwoLevel",
    "UniversalStack",
    "Update",
    "YaRN",
    "ZipfNoise",
]
