"""A Transformer that restores every token of a corrupted text at once, and its kinds of noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import Normal, scoped_name, training_only, weight
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.stack import Stack, StackOutput
from mtf_lib.models.form import Form, Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.system.checks import check_number, check_part
from mtf_lib.system.errors import UserError

# It has a vector of its own, so it is not mistaken for padding or for any token.
MASK = -1


class Noise(ABC):
    @abstractmethod
    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        """A corrupted copy of the batch's targets."""


@dataclass(frozen=True)
class MaskNoise(Noise):
    """Hides each token with the probability `rate`."""

    rate: float = 0.15

    def __post_init__(self) -> None:
        check_number("MaskNoise.rate", self.rate, below=1)

    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        ids = batch["targets"]
        return ops.select(
            random.bernoulli("keep", ids.shape.dims, 1 - self.rate), ids, MASK
        ), Report()


@dataclass(frozen=True)
class ZipfNoise(Noise):
    """Redraws each token with the probability `rate`, by the weights `1 / (id + 10)`."""

    rate: float = 0.15

    def __post_init__(self) -> None:
        check_number("ZipfNoise.rate", self.rate, below=1)

    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        ids, totals = batch["targets"], np.cumsum(1 / (np.arange(vocab_size) + 10))
        bounds = (totals / totals[-1]).astype(np.float32)
        drawn = ops.elementwise(
            lambda u: tf.reshape(tf.searchsorted(bounds, tf.reshape(u, [-1])), u.shape),
            random.uniform("token", ids.shape.dims),
            dtype=tf.int32,
        )
        return ops.select(
            random.bernoulli("keep", ids.shape.dims, 1 - self.rate), ids, drawn
        ), Report()


@dataclass(frozen=True)
class ModelNoise(Noise):
    """Samples every token from a smaller denoiser, which trains alongside.

    Attributes:
        model: Called with `vocab_size`, so bind it without parentheses: `@small/Denoiser`.
    """

    model: Callable[..., "Denoiser"]

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise UserError(f"ModelNoise.model must be like @small/Denoiser, not {self.model!r}.")

    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        model = self.model(vocab_size=vocab_size)
        check_part("ModelNoise.model", model, Denoiser)
        if isinstance(model.noise, ModelNoise):
            raise UserError("The model of a ModelNoise needs another noise, such as MaskNoise.")
        with training_only(batch["targets"].graph):
            loss = model.loss(batch, random, chunked=False)
            scores = mtf.cast(loss.logits, tf.float32) + random.gumbel(
                "token", loss.logits.shape.dims
            )
            # Its objective has the losses of its layers in it already.
            report = replace(loss.report, losses={scoped_name("loss"): loss.objective})
        return ops.argmax(scores, vocab_size), report


@dataclass(frozen=True, kw_only=True)
class Denoiser(Transformer):
    """The loss covers every real token, corrupted or not.

    Attributes:
        eval_noise: Used in evaluation, where it depends only on the text, and on `eval_share` of
            the training rows.
    """

    encoder: Stack
    noise: Noise = MaskNoise()
    eval_noise: Noise = MaskNoise()
    eval_share: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_part("Denoiser.encoder", self.encoder, Stack)
        for setting in "noise", "eval_noise":
            check_part(f"Denoiser.{setting}", getattr(self, setting), Noise)
        check_number("Denoiser.eval_share", self.eval_share, below=1)
        if isinstance(self.eval_noise, ModelNoise):
            raise UserError("ModelNoise is for training, so it cannot be Denoiser.eval_noise.")

    @property
    def form(self) -> Form:
        return Form(Kind.DENOISED)

    def corrupt(self, batch: Batch, random: RandomStream | None) -> tuple[mtf.Tensor, Report]:
        rows, length = batch["targets"].shape
        if random is None:
            terms = mtf.mod(batch["targets"], 1021) * (mtf.mod(batch["position"], 61) + 1)
            by_text = RandomStream(mtf.reduce_sum(terms, reduced_dim=length))
            return self.eval_noise(batch, self.vocab_size, by_text)
        ids, report = self.noise(batch, self.vocab_size, random)
        as_in_evaluation, _ = self.eval_noise(batch, self.vocab_size, random)
        return ops.select(
            random.bernoulli("rows", [rows], self.eval_share), as_in_evaluation, ids
        ), report

    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        ids, report = self.corrupt(batch, random)
        x = self._embedding().look_up(ids)
        mask = weight(x.mesh, "mask", [x.shape[-1]], Normal(self.embedding_stddev))
        x = ops.select(mtf.not_equal(ids, MASK), x, mask)
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        found = self._through("encoder", self.encoder, x, context)
        return replace(found, report=report | found.report)
