"""Which keys each query may attend to."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import cast

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.tokens import Tokens

# Whether a query and a key are near enough, from their indices in the row, in that order.
Window = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class SlidingWindow:
    """The window of keys that are less than `radius` before their query, or at most that after."""

    radius: int

    def __call__(self, query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Whether the key is near enough, from the indices of both in their row."""
        return (key - query > -self.radius) & (key - query <= self.radius)


@dataclass(frozen=True)
class Mask:
    """The rule by which a query sees a key. It never sees one of another segment.

    Attributes:
        queries: The tokens that attend.
        keys: The tokens that they attend to, along `memory_length`.
        causal: A query sees no later key, unless that is in the prefix.
        window: If set, a query sees only the keys that are near it.
        same_tokens: The keys are the queries' own tokens, as in self-attention over whole rows.
        condition: If set, a query sees only the keys for which this is true.
    """

    queries: Tokens
    keys: Tokens
    causal: bool
    _: KW_ONLY
    window: Window | None = None
    same_tokens: bool = False
    condition: mtf.Tensor | None = None

    @property
    def fits_kernel(self) -> bool:
        """Whether the fused attention kernel can apply this mask.

        The kernel handles only self-attention within packed examples, with no bidirectional prefix,
        and with no window but a causal sliding one.
        """
        has_other_window = self.window is not None and self.causal_window is None
        has_other_rule = self.keys.prefix is not None or self.condition is not None
        return self.same_tokens and not has_other_window and not has_other_rule

    @property
    def causal_window(self) -> int | None:
        """How many keys a query sees, up to its own, under a causal sliding window. Else None."""
        is_sliding = self.causal and isinstance(self.window, SlidingWindow)
        return cast(SlidingWindow, self.window).radius if is_sliding else None

    def visible(self) -> mtf.Tensor:
        """Whether each query may attend to each key, as booleans with the dimensions of both.

        They must be in the same packed example, and within any `window`. If `causal`, the key must
        not come later, unless it is in the bidirectional prefix.
        """
        visible = mtf.equal(self.queries.segment, self.keys.segment)
        if self.causal:
            in_order = mtf.greater_equal(self.queries.index, self.keys.index)
            if self.keys.prefix is not None:
                in_order = mtf.logical_or(in_order, mtf.not_equal(self.keys.prefix, 0))
            visible = mtf.logical_and(visible, in_order)
        if self.condition is not None:
            visible = mtf.logical_and(visible, self.condition)
        is_near = self.window
        if is_near is None:
            return visible

        def within_window(allowed: tf.Tensor, key: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
            return allowed & is_near(query, key)

        return ops.elementwise(within_window, visible, self.keys.index, self.queries.index)
