"""The models, layers, optimizers and other settings that Python and gin share, by one name."""

from mtf_lib.checkpoint.writing import Retention
from mtf_lib.core.lora import LoRA
from mtf_lib.data.environments.settings import Environment
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.jobs.training.step import Update
from mtf_lib.layers.attacks import Attack
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.image import BlockAttention, TileAttention
from mtf_lib.layers.attention.latent import LatentAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.long_context import LongRoPE, YaRN
from mtf_lib.layers.attention.memory import MemoryAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.attention.relative_vectors import RelativeVectors
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.block import Block
from mtf_lib.layers.bottlenecks.bits import SemanticHash, SignBottleneck
from mtf_lib.layers.bottlenecks.codebooks import GumbelBottleneck, VectorQuantizer
from mtf_lib.layers.bottlenecks.continuous import GaussianBottleneck, TanhBottleneck
from mtf_lib.layers.cells import Cell, CellBlock, CellBranch
from mtf_lib.layers.evolved import (
    BranchedConvolutions,
    ConvolutionalFeedForward,
    ConvolutionBranch,
    GatedLinearUnit,
)
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.frame_coder import FrameCoder
from mtf_lib.layers.lstm import ConvLSTM
from mtf_lib.layers.neural_memory import NeuralMemory
from mtf_lib.layers.norms import LayerNorm, RMSNorm
from mtf_lib.layers.pixels import LogisticMixture, PixelSoftmax
from mtf_lib.layers.residual import NoResidual, Parallel, PostNorm, PreNorm, Sandwich
from mtf_lib.layers.reversible import ReversibleStack
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.layers.stack import Stack
from mtf_lib.layers.universal import UniversalStack
from mtf_lib.layers.video_latents import DiscreteLatent, GaussianLatent
from mtf_lib.models.convolutional.byte_net import ByteNet
from mtf_lib.models.convolutional.cycle_gan import CycleGAN
from mtf_lib.models.convolutional.gene_expression import GeneExpression
from mtf_lib.models.convolutional.neural_gpu import NeuralGPU
from mtf_lib.models.convolutional.shuffle_exchange import ShuffleExchange
from mtf_lib.models.convolutional.slice_net import SliceNet
from mtf_lib.models.convolutional.text_cnn import TextCNN
from mtf_lib.models.graphs.message_passing import MessagePassing
from mtf_lib.models.images.autoencoder import Autoencoder
from mtf_lib.models.images.fully_connected import FullyConnected
from mtf_lib.models.images.gan import GAN
from mtf_lib.models.images.glow import Glow
from mtf_lib.models.images.image_transformer import ImageTransformer
from mtf_lib.models.images.resnet import ResNet
from mtf_lib.models.images.revnet import RevNet
from mtf_lib.models.images.shake_shake import ShakeShake
from mtf_lib.models.images.vision_transformer import VisionTransformer
from mtf_lib.models.images.xception import Xception
from mtf_lib.models.policies.policy import Policy
from mtf_lib.models.questions.glimpses import Glimpses
from mtf_lib.models.questions.self_attention import QuestionTransformer
from mtf_lib.models.recurrent.lstm_encoder import LSTMEncoder
from mtf_lib.models.recurrent.lstm_seq2seq import LSTMSeq2Seq
from mtf_lib.models.recurrent.neural_stack import NeuralStack
from mtf_lib.models.speech.speech_transformer import SpeechTransformer
from mtf_lib.models.speech.whisper import Whisper
from mtf_lib.models.transformers.denoiser import Denoiser, MaskNoise, ModelNoise, ZipfNoise
from mtf_lib.models.transformers.encoder import Encoder
from mtf_lib.models.transformers.encoder_decoder import EncoderDecoder
from mtf_lib.models.transformers.flow_transformer import FlowTransformer
from mtf_lib.models.transformers.language_model import LanguageModel, PrefixLanguageModel
from mtf_lib.models.transformers.latent_transformer import LatentTransformer
from mtf_lib.models.transformers.masked_language_model import MaskedLanguageModel
from mtf_lib.models.transformers.neural_assistant import NeuralAssistant
from mtf_lib.models.transformers.seq2edits import Seq2Edits
from mtf_lib.models.transformers.similarity import Similarity
from mtf_lib.models.video.basic import BasicNextFrame
from mtf_lib.models.video.emily import Emily
from mtf_lib.models.video.epva import EPVA
from mtf_lib.models.video.savp import SAVP
from mtf_lib.models.video.sv2p import SV2P
from mtf_lib.models.video.video_glow import VideoGlow
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.expert_choice import ExpertChoice
from mtf_lib.moe.routers.grouped_top_k import GroupedTopK
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch, SwitchByPriority
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routers.two_level import TwoLevel
from mtf_lib.moe.routers.vq import VQ
from mtf_lib.objectives.adversarial import AdversarialTraining
from mtf_lib.objectives.answering import Answering
from mtf_lib.objectives.auxiliary_targets import AuxiliaryTargets
from mtf_lib.objectives.block_parallel import BlockParallel
from mtf_lib.objectives.distillation import Distillation
from mtf_lib.objectives.dpo import DPO
from mtf_lib.objectives.grpo import GRPO
from mtf_lib.objectives.regression import Regression
from mtf_lib.objectives.reinforcement.dqn import DQN
from mtf_lib.objectives.reinforcement.ppo import PPO
from mtf_lib.objectives.reinforcement.simple import SimPLe
from mtf_lib.objectives.reward_model import RewardModel
from mtf_lib.objectives.scheduled_sampling import ScheduledSampling
from mtf_lib.objectives.sft import SFT
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.by_pattern import ByPattern
from mtf_lib.optim.diet_adam import DietAdam
from mtf_lib.optim.guard import SkipSteps
from mtf_lib.optim.muon import Muon
from mtf_lib.optim.schedules import Schedule
from mtf_lib.optim.sgd import SGD
from mtf_lib.optim.yellowfin import YellowFin

__all__ = [
    "DPO",
    "DQN",
    "EPVA",
    "GAN",
    "GRPO",
    "PPO",
    "SAVP",
    "SFT",
    "SGD",
    "SV2P",
    "VQ",
    "Adafactor",
    "AdamW",
    "AdversarialTraining",
    "Answering",
    "Attack",
    "Augmentation",
    "Autoencoder",
    "AuxiliaryTargets",
    "BasicNextFrame",
    "Block",
    "BlockAttention",
    "BlockParallel",
    "BranchedConvolutions",
    "ByPattern",
    "ByteNet",
    "Cell",
    "CellBlock",
    "CellBranch",
    "CompressedAttention",
    "ConvLSTM",
    "ConvolutionBranch",
    "ConvolutionalFeedForward",
    "CrossAttention",
    "CycleGAN",
    "Denoiser",
    "DietAdam",
    "DiscreteLatent",
    "Distillation",
    "Emily",
    "Encoder",
    "EncoderDecoder",
    "Environment",
    "ExpertChoice",
    "Experts",
    "FeedForward",
    "FlowTransformer",
    "FrameCoder",
    "FullyConnected",
    "GatedLinearUnit",
    "GaussianBottleneck",
    "GaussianLatent",
    "GeneExpression",
    "Glimpses",
    "Glow",
    "GroupedTopK",
    "GumbelBottleneck",
    "ImageTransformer",
    "LSTMEncoder",
    "LSTMSeq2Seq",
    "LanguageModel",
    "LatentAttention",
    "LatentTransformer",
    "LayerNorm",
    "LoRA",
    "LocalAttention",
    "LogisticMixture",
    "LongRoPE",
    "MaskNoise",
    "MaskedLanguageModel",
    "MemoryAttention",
    "MessagePassing",
    "MixtureOfExperts",
    "ModelNoise",
    "Muon",
    "NeuralAssistant",
    "NeuralGPU",
    "NeuralMemory",
    "NeuralStack",
    "NoResidual",
    "NoTokenLeftBehind",
    "NoisyTopK",
    "Parallel",
    "PixelSoftmax",
    "Policy",
    "PostNorm",
    "PreNorm",
    "PrefixLanguageModel",
    "QuestionTransformer",
    "RMSNorm",
    "Regression",
    "RelativePositions",
    "RelativeVectors",
    "ResNet",
    "Retention",
    "RevNet",
    "ReversibleStack",
    "RewardModel",
    "Rotary",
    "Sandwich",
    "Schedule",
    "ScheduledSampling",
    "SelfAttention",
    "SemanticHash",
    "Seq2Edits",
    "ShakeShake",
    "ShuffleExchange",
    "SignBottleneck",
    "SimPLe",
    "Similarity",
    "Sinusoids",
    "SkipSteps",
    "SliceNet",
    "SpanCorruption",
    "SpeechTransformer",
    "Stack",
    "Switch",
    "SwitchByPriority",
    "TanhBottleneck",
    "TextCNN",
    "TileAttention",
    "TopK",
    "TwoLevel",
    "UniversalStack",
    "Update",
    "VectorQuantizer",
    "VideoGlow",
    "VisionTransformer",
    "Whisper",
    "Xception",
    "YaRN",
    "YellowFin",
    "ZipfNoise",
]
