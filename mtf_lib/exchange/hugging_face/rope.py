"""Rotary positions in a Hugging Face `config.json`, to and from our `Rotary`."""

from collections.abc import Mapping
from typing import Any

from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.layers.attention.long_context import LongRoPE, YaRN, yarn_magnitude
from mtf_lib.layers.attention.rotary import Rotary

Bindings = dict[str, Any]

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope:
    """The settings of one rotary embedding, as `transformers` resolves them.

    Attributes:
        name: The setting of `config.json` that holds them, which a refusal names.
        kind: Their `rope_type`.
    """

    def __init__(self, config: ForeignSettings, name: str, values: Any, base: float) -> None:
        """Reads `values`, from the setting `name` of `config`.

        `base` stands in for `rope_theta`.
        """
        if not isinstance(values, Mapping):
            config.refuse(name)
            values = {}
        self._config = config
        self.name = name
        self.settings = ForeignSettings(f"{name} of {config.path}", values)
        self.base = self.settings.number("rope_theta", base)
        self.kind = self.settings.get("rope_type", self.settings.get("type", "default"))

    @classmethod
    def of(cls, config: ForeignSettings, base_name: str = "rope_theta") -> "Rope":
        """The only rotary embedding of a model. Older files give its base as `base_name`."""
        # The older name wins where a config has both.
        name = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
        config.ignore(["rope_parameters"])
        return cls(config, name, config.get(name, {}), config.number(base_name, 10_000.0))

    @property
    def original_length(self) -> int:
        """The length before stretching. The top level wins over the settings of the embedding."""
        length = self.settings.count(
            _ORIGINAL_LENGTH, self._config.count("max_position_embeddings")
        )
        return self._config.count(_ORIGINAL_LENGTH, length)

    @property
    def factor(self) -> float:
        """How many times the original length the model reaches, by default its longest."""
        longest = self._config.count("max_position_embeddings")
        return self.settings.number("factor", longest / self.original_length)

    def _yarn(self) -> Bindings:
        """The bindings of `YaRN`."""
        settings = self.settings
        magnitude = settings.number("attention_factor", None)
        own, of_all = settings.get("mscale", 0), settings.get("mscale_all_dim", 0)
        if magnitude is None and own and of_all:
            magnitude = yarn_magnitude(self.factor, own) / yarn_magnitude(self.factor, of_all)
        return {
            "Rotary.scaling": Gin("@YaRN()"),
            "YaRN.factor": self.factor,
            "YaRN.original_length": self.original_length,
            "YaRN.fast_turns": settings.get("beta_fast", 0) or 32.0,
            "YaRN.slow_turns": settings.get("beta_slow", 0) or 1.0,
            "YaRN.round_range": settings.get("truncate", True),
            "YaRN.magnitude": magnitude,
        }

    def _long_rope(self) -> Bindings:
        """The bindings of `LongRoPE`."""
        return {
            "Rotary.scaling": Gin("@LongRoPE()"),
            "LongRoPE.short_factors": self.settings.get("short_factor"),
            "LongRoPE.long_factors": self.settings.get("long_factor"),
            "LongRoPE.factor": self.factor,
            "LongRoPE.original_length": self.original_length,
            "LongRoPE.magnitude": self.settings.number("attention_factor", None),
        }

    def bindings(self, fraction: float | None = None) -> Bindings:
        """The gin bindings of `Rotary` and its scaling. Settings that they lack are refused.

        `fraction` is the default share of a head that is turned, in a family that can turn a part.
        """
        settings = self.settings
        bindings: Bindings = {
            "Rotary.base": self.base,
            "Rotary.fraction": settings.number("partial_rotary_factor", fraction or 1.0),
            "Rotary.stretch": settings.number("factor")
            if self.kind in ("linear", "llama3")
            else 1.0,
            "Rotary.stretch_between": None,
            "Rotary.scaling": None,
        }
        if self.kind == "llama3":
            bindings["Rotary.stretch_between"] = (
                self.original_length / settings.number("high_freq_factor"),
                self.original_length / settings.number("low_freq_factor"),
            )
        elif self.kind == "yarn":
            bindings |= self._yarn()
        elif self.kind == "longrope":
            bindings |= self._long_rope()
        elif self.kind == "default":
            settings.ignore([_ORIGINAL_LENGTH])
        is_known = self.kind in ("default", "linear", "llama3", "yarn", "longrope")
        is_wrongly_partial = fraction is None and bindings["Rotary.fraction"] != 1
        if not is_known or is_wrongly_partial or settings.unread:
            self._config.refuse(self.name)
        return bindings


def rope_scaling(rotary: Rotary) -> dict[str, Any] | None:
    """The value of `rope_scaling` in `config.json`, or None if positions are not stretched."""
    scaling = rotary.scaling
    if isinstance(scaling, YaRN):
        return {
            "rope_type": "yarn",
            "factor": float(scaling.factor),
            _ORIGINAL_LENGTH: scaling.original_length,
            "beta_fast": float(scaling.fast_turns),
            "beta_slow": float(scaling.slow_turns),
            "truncate": scaling.round_range,
            "attention_factor": float(scaling.amplitude),
        }
    if isinstance(scaling, LongRoPE):
        return {
            "rope_type": "longrope",
            "factor": float(scaling.factor),
            _ORIGINAL_LENGTH: scaling.original_length,
            "short_factor": list(scaling.short_factors),
            "long_factor": list(scaling.long_factors),
            "attention_factor": float(scaling.amplitude),
        }
    if not rotary.stretch_between:
        return {"rope_type": "linear", "factor": rotary.stretch} if rotary.stretch != 1 else None
    short_wavelength, long_wavelength = rotary.stretch_between
    return {
        "rope_type": "llama3",
        "factor": float(rotary.stretch),
        _ORIGINAL_LENGTH: round(long_wavelength),
        "high_freq_factor": round(long_wavelength) / short_wavelength,
        "low_freq_factor": round(long_wavelength) / long_wavelength,
    }
