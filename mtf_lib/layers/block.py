"""A block: sublayers one after the other, each inside a residual connection."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.context import Context, Output, Report, State, Sublayer
from mtf_lib.layers.norms import Norm, RMSNorm
from mtf_lib.layers.residual import PreNorm, Residual
from mtf_lib.layers.sublayer_checks import IS_SUBLAYER, call_sublayer, check_output
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Rate, Settings, Takes

# Each sublayer's decoding state, in the order in which they are listed.
Cache = tuple[State, ...]


@dataclass(frozen=True)
class StackOutput:
    """The result of a block or of a stack, with the states and reports of all its sublayers."""

    value: mtf.Tensor
    cache: Cache
    report: Report


def _sublayers_by_scope(entry: Any) -> dict[str | None, Sublayer]:
    """Maps a variable scope's name to each sublayer in one entry of `Block.sublayers`.

    A list of parallel branches gets `branch_0`, `branch_1`, ... A lone sublayer gets the key None,
    since it needs no scope of its own.
    """
    if isinstance(entry, list | tuple) and entry:
        return {f"branch_{number}": sublayer for number, sublayer in enumerate(entry)}
    return {None: entry}


@dataclass
class _Branch:
    """A sublayer as a residual connection sees it: a function from one tensor to another.

    Attributes:
        outputs: The whole result of each call, from which the block takes the state and report.
    """

    name: str
    scope_name: str | None
    sublayer: Sublayer
    context: Context
    state: State
    dropout_rate: float
    outputs: list[Output] = field(default_factory=list)

    def _scope(self) -> AbstractContextManager[object]:
        """Enters this branch's variable scope, or does nothing if it has none."""
        return scope(self.scope_name) if self.scope_name else nullcontext()

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        """Applies the sublayer to `x`, and returns only its output tensor.

        The whole `Output`, with its decoding state, losses and metrics, is appended to `outputs`
        for the block to collect.
        """
        with self._scope():
            output = call_sublayer(self.name, self.sublayer, x, self.context, self.state)
        check_output(self.name, output, x)
        self.outputs.append(output)
        return output.value

    def dropout(self, x: mtf.Tensor) -> mtf.Tensor:
        """Applies the block's dropout, drawn in this branch's scope so that each has its own."""
        with self._scope():
            return self.context.dropout(x, self.dropout_rate)

    def only_output(self) -> Output:
        """The sublayer's `Output`. Raises unless the residual connection called it exactly once."""
        if len(self.outputs) != 1:
            raise UserError(
                f"Block.residual must call each branch once, but called '{self.name}' "
                f"{len(self.outputs)} times."
            )
        return self.outputs[0]


@dataclass(frozen=True)
class Block(Settings):
    """Applies each sublayer in turn, by default as `x + dropout(sublayer(norm(x)))`.

    Attributes:
        sublayers: Pairs of a name, which prefixes the variables in checkpoints, and a sublayer.
            A list of sublayers in its place are branches, which share the norm and are added.
        residual: Where the norm stands: `PreNorm()`, `PostNorm()`, `Sandwich()` or `Parallel()`.
    """

    sublayers: Sequence[tuple[str, Sublayer | Sequence[Sublayer]]]
    norm: Norm = RMSNorm()
    _: KW_ONLY
    dropout_rate: Rate = 0.0
    residual: Annotated[Residual, Takes("x", "branches", "norm")] = PreNorm()

    def __post_init__(self) -> None:
        super().__post_init__()
        for pair in self.sublayers:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and str(pair[0]).isidentifier()):
                raise UserError(
                    "Block.sublayers holds pairs such as ('attention', @SelfAttention()), "
                    f"not {pair!r}."
                )
            name, entry = pair
            for sublayer in _sublayers_by_scope(entry).values():
                IS_SUBLAYER.check(f"In Block.sublayers, '{name}'", sublayer)
        names = [name for name, _ in self.sublayers]
        if len(set(names)) < len(names):
            raise UserError(f"Block.sublayers needs a different name for each, not {names}.")

    @property
    def flat_sublayers(self) -> list[Sublayer]:
        """The sublayers without their names, each branch by itself."""
        flat: list[Sublayer] = []
        for _, entry in self.sublayers:
            flat += _sublayers_by_scope(entry).values()
        return flat

    def __call__(self, x: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """Applies each sublayer in its residual connection, mapping [..., d_model] to the same.

        In a decoding step, `cache` begins with the previous state of each of this block's
        sublayers. Returns the new `x`, the new states, and the sublayers' merged report of losses,
        metrics and variable updates.
        """
        old_states = iter(cache)
        new_states: list[State] = []
        report = Report()
        for name, entry in self.sublayers:
            branches = [
                _Branch(name, scope_name, layer, context, next(old_states, ()), self.dropout_rate)
                for scope_name, layer in _sublayers_by_scope(entry).items()
            ]
            with scope(name):
                x = self._connect(x, branches)
            for branch in branches:
                output = branch.only_output()
                new_states.append(output.state)
                report |= output.report
        return StackOutput(x, tuple(new_states), report)

    def _connect(self, x: mtf.Tensor, branches: Sequence[_Branch]) -> mtf.Tensor:
        """Applies the residual connection, and checks its result, since it may be a user's."""
        y = self.residual(x, branches, self.named_norm)
        if isinstance(y, mtf.Tensor) and set(y.shape) == set(x.shape):
            return y
        actual = y.shape if isinstance(y, mtf.Tensor) else type(y).__name__
        raise UserError(f"Block.residual must return a tensor of {x.shape}, not {actual}.")

    def named_norm(self, x: mtf.Tensor, name: str = "norm") -> mtf.Tensor:
        """Applies the norm, with its weights in the scope `name`."""
        with scope(name):
            return self.norm(x)
