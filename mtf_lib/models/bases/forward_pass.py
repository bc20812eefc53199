"""One pass of a model over rows that hold an example each."""

from dataclasses import dataclass, field, replace
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope, scoped_name
from mtf_lib.layers.context import Context, EncoderOutput, Report, State, Sublayer
from mtf_lib.layers.recurrence import RecurrentStep, recur
from mtf_lib.layers.sinusoids import Sinusoids
from mtf_lib.layers.stack import Cache, Stack


@dataclass
class _Collected:
    """What the layers of a pass have handed back so far."""

    cache: Cache = ()
    report: Report = field(default_factory=Report)


@dataclass(frozen=True)
class Pass:
    """Applies a model's layers, and carries their decoding states and their losses for it.

    A decoder must call the same layers in the same order each time.

    Attributes:
        earlier: The layers' states after the last decoding step.
    """

    context: Context
    earlier: Cache = ()
    collected: _Collected = field(default_factory=_Collected)

    @classmethod
    def over(
        cls,
        segment: mtf.Tensor,
        random: RandomStream | None = None,
        *,
        causal: bool = False,
        encoded: EncoderOutput | None = None,
    ) -> "Pass":
        """A pass over rows that begin with their example. `segment` is 0 at padding."""
        position = mtf.broadcast(ops.indices(segment.mesh, segment.shape[-1]), segment.shape)
        return cls(Context.of_rows(segment, position, random, causal=causal, encoded=encoded))

    def with_segment(self, segment: mtf.Tensor, *, causal: bool = False) -> "Pass":
        """This pass over other whole rows, or with its rows cut into other parts."""
        over = Pass.over(segment, self.context.random, causal=causal, encoded=self.context.encoded)
        return replace(self, context=over.context)

    @property
    def is_real(self) -> mtf.Tensor:
        """True at each token that is no padding."""
        return mtf.not_equal(self.context.tokens.segment, 0)

    @property
    def report(self) -> Report:
        """The losses and metrics of the layers so far, for a `Loss`."""
        return self.collected.report

    def masked(self, x: mtf.Tensor) -> mtf.Tensor:
        """`x`, with zeros at padding."""
        return ops.select(self.is_real, x, 0)

    def with_positions(self, x: mtf.Tensor) -> mtf.Tensor:
        """`x`, plus the sinusoids of each token's position."""
        return x + mtf.cast(Sinusoids()(self.context.tokens.position, x.shape[-1]), x.dtype)

    @property
    def _waiting(self) -> Cache:
        """The earlier states of the layers that have yet to be applied."""
        return self.earlier[len(self.collected.cache) :]

    def apply(self, name: str, layer: Sublayer | Stack, x: mtf.Tensor) -> mtf.Tensor:
        """The result of a sublayer or a stack, whose weights are in the scope `name`."""
        output: Any
        with scope(name):
            if isinstance(layer, Stack):
                output = layer(x, self.context, self._waiting)
                self.collected.cache += output.cache
            else:
                output = layer(x, self.context, next(iter(self._waiting), ()))
                self.collected.cache += (output.state,)
        self.collected.report |= output.report
        return output.value

    def recur(
        self, name: str, step: RecurrentStep, first: State, inputs: Any, *, reverse: bool = False
    ) -> tuple[State, mtf.Tensor]:
        """Runs `state, y = step(state, x)` over the tokens, as `scan` does, and also in decoding.

        A state is a tuple of tensors. It returns the last one, and the outputs.
        """
        earlier = next(iter(self._waiting), ())
        with scope(name):
            state, outputs = recur(step, first, inputs, self.context, earlier, reverse)
        self.collected.cache += (state,)
        return state, outputs

    def add_loss(self, name: str, loss: mtf.Tensor) -> None:
        """In training, adds a scalar to what is minimized, and logs it."""
        self.collected.report |= Report(losses={scoped_name(name): loss})

    def add_metric(self, name: str, value: mtf.Tensor) -> None:
        """In training, logs a scalar."""
        self.collected.report |= Report(metrics={scoped_name(name): value})
