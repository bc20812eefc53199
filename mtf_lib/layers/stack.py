"""Residual blocks, and stacks of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.core.compat import mtf
from mtf_lib.core.errors import UserError, check_count, check_number, check_part
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context, State, Sublayer
from mtf_lib.layers.norms import Norm, RMSNorm

MAX_LAYERS = 4096

# Each sublayer's decoding state, in the order in which they run.
Cache = tuple[State, ...]


@dataclass(frozen=True)
class Block:
    """Applies `x + dropout(sublayer(norm(x)))` for each sublayer in turn.

    Attributes:
        sublayers: Pairs of a name, which prefixes the variables in checkpoints, and a sublayer.
    """

    sublayers: Sequence[tuple[str, Sublayer]]
    norm: Norm = RMSNorm()
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_number("Block.dropout_rate", self.dropout_rate, below=1)
        check_part("Block.norm", self.norm)
        for pair in self.sublayers:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and str(pair[0]).isidentifier()):
                raise UserError(
                    "Block.sublayers holds pairs such as ('attention', @SelfAttention()), "
                    f"not {pair!r}."
                )
            check_part("Block.sublayers", pair[1])
        names = [name for name, _ in self.sublayers]
        if len(set(names)) < len(names):
            raise UserError(f"Block.sublayers needs a different name for each, not {names}.")

    def __call__(
        self, x: mtf.Tensor, context: Context, cache: Cache = ()
    ) -> tuple[mtf.Tensor, Cache]:
        states = []
        for number, (name, sublayer) in enumerate(self.sublayers):
            with scope(name):
                with scope("norm"):
                    normalized = self.norm(x)
                output = sublayer(normalized, context, cache[number] if cache else ())
                x += context.dropout(output.value, self.dropout_rate)
            states.append(output.state)
        return x, tuple(states)


@dataclass(frozen=True)
class Stack:
    """`num_layers` blocks, each with its own weights, closed by the block's norm and dropout."""

    block: Block
    num_layers: int

    def __post_init__(self) -> None:
        check_part("Stack.block", self.block)
        check_count("Stack.num_layers", self.num_layers, most=MAX_LAYERS)

    def __call__(
        self, x: mtf.Tensor, context: Context, cache: Cache = ()
    ) -> tuple[mtf.Tensor, Cache]:
        width = len(self.block.sublayers)
        new_cache: Cache = ()
        x = context.dropout(x, self.block.dropout_rate)
        for layer in range(self.num_layers):
            with scope(f"block_{layer}"):
                x, states = self.block(x, context, cache[layer * width : (layer + 1) * width])
            new_cache += states
        with scope("final_norm"):
            return context.dropout(self.block.norm(x), self.block.dropout_rate), new_cache
