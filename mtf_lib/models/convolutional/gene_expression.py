"""Predicting counts of reads along a stretch of DNA, by pooled and then dilated convolutions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Output
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.models.bases.array_model import Model
from mtf_lib.objectives.regression import Regression
from mtf_lib.system.settings import Count, Rate, Settings, Whole

# A, C, G, T, and a base that is not known.
_KINDS_OF_BASE = 5
_BASES_IN_A_TOKEN = 4
_POOLS = 2, 2, 2, 4
_BASES_IN_A_BIN = _BASES_IN_A_TOKEN * math.prod(_POOLS)


def _in_runs(x: mtf.Tensor, size: int) -> tuple[mtf.Tensor, mtf.Dimension]:
    """`x` with its `length` cut into runs of that `size`, and the dimension along a run."""
    length = x.shape.get_dim_by_name("length")
    run = mtf.Dimension("_run", size)
    return mtf.replace_dimensions(
        x, length, [mtf.Dimension("length", length.size // size), run]
    ), run


@dataclass(frozen=True, kw_only=True)
class GeneExpression(Settings, Model):
    """From `bases`, numbers from 0 to 4, to the rates of the Poisson `counts` of each 128.

    Attributes:
        num_bins: An example has this many times 128 bases.
        num_tracks: The counts of each bin, such as one for each tissue.
        num_layers: The convolutions after the pooling, dilated by 2, 4 and so on. Each appends
            its channels to those before it.
    """

    num_bins: Count = 64
    num_tracks: Count = 1
    d_model: Count = 256
    window: Count = 20
    num_layers: Annotated[int, Whole(most=20)] = 7
    dropout_rate: Rate = 0.1

    @property
    def inputs(self) -> Mapping[str, tuple[Any, ...]]:  # type: ignore[override]
        """The arrays of one example."""
        return {
            "bases": (f"length:{self.num_bins * _BASES_IN_A_BIN}", "int32", range(_KINDS_OF_BASE)),
            "counts": (f"length:{self.num_bins},tracks:{self.num_tracks}", "float32"),
        }

    def _layer(self, name: str, x: mtf.Tensor, dilation: int, training: bool) -> mtf.Tensor:
        channels = mtf.Dimension("channels", self.d_model)
        with scope(name):
            x = convolution(x, "kernel", "length", channels, self.window, dilation=dilation)
            return mtf.dropout(mtf.relu(LayerNorm()(x)), training, rate=self.dropout_rate)

    def _log_rates(self, bases: mtf.Tensor, training: bool) -> mtf.Tensor:
        runs, run = _in_runs(bases, _BASES_IN_A_TOKEN)
        digits = enumerate(mtf.unstack(runs, run))
        tokens = mtf.add_n([base * _KINDS_OF_BASE**place for place, base in digits])
        kinds = mtf.Dimension("_tokens", _KINDS_OF_BASE**_BASES_IN_A_TOKEN)
        dims = [kinds, mtf.Dimension("d_model", self.d_model)]
        x = take_along(
            weight(bases.mesh, "embedding", dims, Normal(1.0), use="table"), kinds, tokens
        )
        for number, pool in enumerate(_POOLS):
            x, run = _in_runs(self._layer(f"pooled_{number}", x, 1, training), pool)
            x = mtf.reduce_max(x, reduced_dim=run)
        for number in range(self.num_layers):
            x = join([x, self._layer(f"dilated_{number}", x, 2 ** (number + 1), training)], "_all")
        hidden = mtf.Dimension("channels", self.d_model)
        x = mtf.relu(linear(x, "hidden", [x.shape[-1]], [hidden], use_bias=True))
        tracks = mtf.Dimension("tracks", self.num_tracks)
        return linear(x, "output", [hidden], [tracks], use_bias=True, gives_logits=True)

    def default_objective(self) -> Objective:
        """It minimizes the counts' Poisson loss."""
        return Regression(loss="poisson")

    def predict_values(
        self, batch: Mapping[str, mtf.Tensor], random: Any
    ) -> tuple[Output, mtf.Tensor]:
        """The logarithms of the rates, and the true counts."""
        return Output(self._log_rates(batch["bases"], random is not None)), batch["counts"]

    def predict(self, batch: Mapping[str, mtf.Tensor]) -> Mapping[str, mtf.Tensor]:
        """The expected counts."""
        return {"rates": mtf.exp(self._log_rates(batch["bases"], training=False))}
