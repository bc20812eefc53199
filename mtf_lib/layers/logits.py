"""Logits that are computed only when they are used, and then perhaps a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.subgraph import Tensors
from mtf_lib.layers import chunked_loss
from mtf_lib.layers.losses import TokenLosses
from mtf_lib.layers.matrices import Matrix
from mtf_lib.layers.soft_cap import soft_cap


@dataclass(frozen=True)
class LazyLogits:
    """The product of `hidden` and `table`. With no table, `hidden` is the logits already.

    Attributes:
        classes: How many of the logits are real. The rest are filler.
        table: [vocab, d_model].
        cap: A soft cap on their size.
        chunks: The most parts that training computes them in. None chooses by their size.
        bias: [vocab], added to the product.
    """

    hidden: mtf.Tensor
    classes: int
    table: Matrix | None = None
    cap: float | None = None
    chunks: int | None = None
    bias: mtf.Tensor | None = None

    def _from_products(self, products: mtf.Tensor) -> mtf.Tensor:
        """The logits, from the bare products with the table: with any bias, and any soft cap."""
        logits = products if self.bias is None else products + mtf.to_float(self.bias)
        return logits if self.cap is None else soft_cap(logits, self.cap)

    @cached_property
    def value(self) -> mtf.Tensor:
        """All the logits at once."""
        if self.table is None:
            return self._from_products(self.hidden)
        return self._from_products(self.table.logits(self.hidden))

    def _chunk_count(self, with_gradients: bool) -> int:
        """The number of chunks along `length` to compute the logits in, to save memory.

        It is 1 with no output table, since the logits then exist already.
        """
        if self.table is None:
            return 1
        if with_gradients:
            return chunked_loss.chunk_count(self.hidden, self.table, self.chunks)
        return chunked_loss.chunk_count_without_gradients(self.hidden, self.table, self.chunks)

    def map(
        self, fn: Callable[..., Tensors], *more: mtf.Tensor, with_gradients: bool = False
    ) -> Tensors:
        """Computes `fn(logits, *more)`, a chunk of tokens at a time if the logits are large.

        `fn` must treat each token by itself. `more` and the results are [batch, length].
        `with_gradients` chooses training's number of chunks instead of evaluation's.
        """
        count = self._chunk_count(with_gradients)
        if count == 1 or self.table is None:
            return fn(self.value, *more)

        def of_products(products: mtf.Tensor, *rest: mtf.Tensor) -> Tensors:
            return fn(self._from_products(products), *rest)

        return chunked_loss.map_in_chunks(count, of_products, self.hidden, self.table, *more)

    def summed_loss(
        self,
        score: Callable[[mtf.Tensor, mtf.Tensor], TokenLosses],
        targets: mtf.Tensor,
        mask: mtf.Tensor,
        chunked: bool,
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Returns the loss summed over `mask`, and each token's negative log-probability.

        `score(logits, targets)` gives the per-token losses. `chunked` allows computing the logits a
        chunk of tokens at a time, to save memory.
        """
        count = self._chunk_count(with_gradients=True) if chunked else 1
        if count == 1 or self.table is None:
            losses = score(self.value, targets)
            return mtf.reduce_sum(ops.select(mask, losses.objective, 0)), losses.nats
        if self.bias is not None:  # The quicker way below gives a bias no gradient.

            def both(logits: mtf.Tensor, targets: mtf.Tensor) -> Tensors:
                losses = score(logits, targets)
                return [losses.objective, losses.nats]

            objective, nats = self.map(both, targets, with_gradients=True)
            return mtf.reduce_sum(ops.select(mask, objective, 0)), mtf.stop_gradient(nats)

        def of_products(products: mtf.Tensor, targets: mtf.Tensor) -> TokenLosses:
            return score(self._from_products(products), targets)

        return chunked_loss.sum_in_chunks(
            count, of_products, self.hidden, self.table, targets, mask
        )
