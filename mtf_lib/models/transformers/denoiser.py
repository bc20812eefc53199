"""A Transformer that restores every token of a corrupted text at once, and its kinds of noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import Normal, scope, scoped_name, training_only, weight
from mtf_lib.data.examples.denoising import DenoisingExamples
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.layers.context import Context, Report
from mtf_lib.layers.evaluation_noise import random_by_text
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer
from mtf_lib.system.checks import check_part
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, Rate, Settings

# It has a vector of its own, so it is not mistaken for padding or for any token.
MASK = -1


class Noise(Settings, ABC):
    """A way to corrupt a text."""

    @abstractmethod
    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        """A corrupted copy of the batch's target ids, and a report of any auxiliary loss."""


@dataclass(frozen=True)
class MaskNoise(Noise):
    """Hides each token with the probability `rate`.

    Attributes:
        rate: The chance that a token is hidden.
    """

    rate: Rate = 0.15

    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        """The batch's targets, each replaced by MASK with the probability `rate`, and no report."""
        ids = batch["targets"]
        keep = random.bernoulli("keep", ids.shape.dims, 1 - self.rate)
        return ops.select(keep, ids, MASK), Report()


@dataclass(frozen=True)
class ZipfNoise(Noise):
    """Redraws each token with the probability `rate`, by the weights `1 / (id + 10)`.

    Attributes:
        rate: The chance that a token is redrawn.
    """

    rate: Rate = 0.15

    def __call__(
        self, batch: Batch, vocab_size: int, random: RandomStream
    ) -> tuple[mtf.Tensor, Report]:
        """The batch's targets, each redrawn with the probability `rate`, and no report.

        A new id has the weight `1 / (id + 10)`, and is drawn by inverting the cumulative sum.
        """
        ids = batch["targets"]
        totals = np.cumsum(1 / (np.arange(vocab_size) + 10))
        bounds = (totals / totals[-1]).astype(np.float32)
        drawn = ops.elementwise(
            lambda u: tf.reshape(tf.searchsorted(bounds, tf.reshape(u, [-1])), u.shape),
            random.uniform("token", ids.shape.dims),
            dtype=tf.int32,
        )
        keep = random.bernoulli("keep", ids.shape.dims, 1 - self.rate)
        return ops.select(keep, ids, drawn), Report()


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
        """A sample from the small model at each token, and that model's own loss to report."""
        model = self.model(vocab_size=vocab_size)
        check_part("ModelNoise.model", model, Denoiser)
        if isinstance(model.noise, ModelNoise):
            raise UserError("The model of a ModelNoise needs another noise, such as MaskNoise.")
        with training_only(batch["targets"].graph):
            predictions = model.predict_targets(batch, random)
            loss = predictions.cross_entropy(chunked=False)
            logits = predictions.logits
            scores = mtf.to_float(logits) + random.gumbel("token", logits.shape.dims)
            losses = {scoped_name("loss"): loss.with_auxiliary_terms()}
        return ops.argmax(scores, vocab_size), replace(loss.report, losses=losses)


@dataclass(frozen=True, kw_only=True)
class Denoiser(Transformer):
    """Predicts every real token of a text from a corrupted copy, whether it was changed or not.

    Attributes:
        noise: How a training text is corrupted.
        eval_noise: The noise of evaluation, which depends only on the text.
        eval_share: This share of the training rows gets that noise too, so that it is known.
    """

    encoder: CheckedStack
    noise: Annotated[Noise, InstanceOf(Noise)] = MaskNoise()
    eval_noise: Annotated[Noise, InstanceOf(Noise)] = MaskNoise()
    eval_share: Rate = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.eval_noise, ModelNoise):
            raise UserError("ModelNoise is for training, so it cannot be Denoiser.eval_noise.")

    @property
    def example_format(self) -> TextExamples:
        """It reads documents as they are, and adds the noise itself."""
        return DenoisingExamples()

    def corrupt(self, batch: Batch, random: RandomStream | None) -> tuple[mtf.Tensor, Report]:
        """The batch's target ids with noise, and a report of any auxiliary loss of that noise.

        In evaluation `random` is None, and the noise is seeded by each row's text, so that it
        repeats. In training, `eval_share` of the rows get evaluation's kind of noise.
        """
        if random is None:
            return self.eval_noise(batch, self.vocab_size, random_by_text(batch))
        ids, report = self.noise(batch, self.vocab_size, random)
        as_in_evaluation, _ = self.eval_noise(batch, self.vocab_size, random)
        has_eval_noise = random.bernoulli("rows", batch["targets"].shape.dims[:1], self.eval_share)
        return ops.select(has_eval_noise, as_in_evaluation, ids), report

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """The logits of each original token, from a corrupted copy of its whole text.

        Masked tokens get a learned vector of their own. The report joins the noise's and the
        layers'.
        """
        ids, noise_report = self.corrupt(batch, random)
        x = self.embed(ids)
        mask_vector = weight(x.mesh, "mask", [x.shape[-1]], Normal(self.embedding_stddev))
        x = ops.select(mtf.not_equal(ids, MASK), x, mask_vector)
        context = Context.of_rows(batch["segment"], batch["position"], random, causal=False)
        with scope("encoder"):
            hidden = self.encoder(self.add_positions(x, batch["position"]), context)
        return self.output_layer(hidden.value), noise_report | hidden.report
