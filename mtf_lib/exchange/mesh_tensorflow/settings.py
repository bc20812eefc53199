"""The settings of Mesh TensorFlow's Unitransformer and Bitransformer, as ours."""

from dataclasses import dataclass
from typing import Any

from mtf_lib.exchange.settings import Gin, Recipe, Settings
from mtf_lib.system.errors import UserError

# A setting of one of these that is not read here might change what the model computes.
MODEL_PARTS = frozenset(
    {
        *(
            "Unitransformer",
            "Bitransformer",
            "make_bitransformer",
            "make_layer_stack",
            "LayerStack",
        ),
        *(
            "SelfAttention",
            "LocalSelfAttention",
            "EncDecAttention",
            "DenseReluDense",
            "VocabEmbedding",
        ),
        *("get_vocab_embedding_cls", "unit_scaling_convention", "sublayer_rms_norm", "attention"),
        *("enc_dec_attention", "enc_dec_attention_bias", "attention_params"),
    }
)
_ACTIVATIONS = {name: (name, False) for name in ("relu", "gelu", "swish")}
_ACTIVATIONS_AND_GATES: dict[Any, tuple[str, bool]] = {
    **_ACTIVATIONS,
    **{(name,): form for name, form in _ACTIVATIONS.items()},
    **{(name, "linear"): (name, True) for name in _ACTIVATIONS},
}
_NORM, _DROPOUT = "@sublayer_rms_norm", "@sublayer_dropout"
_SUBLAYERS = {
    "LayerStack.sublayers_initial": (_DROPOUT,),
    "LayerStack.sublayers_per_layer": (
        _NORM,
        "@sublayer_call_layer",
        _DROPOUT,
        "@sublayer_residual",
    ),
    "LayerStack.sublayers_final": (_NORM, _DROPOUT),
}
_FIXED = {
    "unit_scaling_convention.value": False,
    "VocabEmbedding.scale_variable_like_classifier_weights": False,
    "get_vocab_embedding_cls.cls": "@VocabEmbedding",
    "make_layer_stack.layer_stack_cls": "@LayerStack",
    "Unitransformer.ensemble": None,
    "Unitransformer.input_full_attention": False,
    "Unitransformer.sinusoid_positional_embedding": False,
    "EncDecAttention.relative_attention_type": None,
    "SelfAttention.attention_func": None,
    "SelfAttention.combine_dims": True,
    "SelfAttention.keep_query_heads_dims": False,
    "SelfAttention.use_hyperprompt": False,
}
# They matter only to upstream's training, or to a feature that _FIXED keeps off.
TRAINING = frozenset(
    {
        *(
            "LayerStack.recompute_grads",
            "Unitransformer.loss_denominator",
            "Unitransformer.loss_fn",
        ),
        *("Unitransformer.loss_on_targets_only", "Unitransformer.token_dropout_rate"),
        *(
            "SelfAttention.z_loss_coeff",
            "SelfAttention.hyperprompt_mtlshare",
            "SelfAttention.hyperprompt_task_num",
        ),
    }
)
# Theirs, and our class and name for it.
_LAYERS = {
    "@SelfAttention": ("SelfAttention", "attention"),
    "@LocalSelfAttention": ("LocalAttention", "attention"),
    "@EncDecAttention": ("CrossAttention", "cross_attention"),
    "@DenseReluDense": ("FeedForward", "feed_forward"),
}


@dataclass(frozen=True)
class Naming:
    """How one stack names its variables.

    Attributes:
        layers: For each sublayer of a block, its class, and the name that it was given, if any.
    """

    scope: str
    layers: tuple[tuple[str, str | None], ...]
    block_scope: bool
    norm: str
    final_norm: str


class _Stack:
    """The settings that apply in one gin scope."""

    def __init__(self, settings: Settings, scope: str, ours: str) -> None:
        self._settings, self._scope, self._ours = settings, scope, ours
        self.bindings: dict[str, Any] = {}

    def _key(self, name: str) -> str:
        scoped = f"{self._scope}/{name}"
        self._settings.ignore([name])
        return scoped if scoped in self._settings.values else name

    def get(self, name: str, default: Any) -> Any:
        return self._settings.get(self._key(name), default)

    def expect(self, name: str, value: Any) -> None:
        self._settings.expect(self._key(name), value)

    def _bind(self, part: str, **values: Any) -> None:
        self.bindings |= {f"{self._ours}{part}.{name}": value for name, value in values.items()}

    def _attention(self, theirs: str, ours: str) -> None:
        # Cross-attention passes its arguments on to self-attention, and so takes its settings.
        own = "LocalSelfAttention" if theirs == "LocalSelfAttention" else "SelfAttention"

        def setting(name: str, default: Any) -> Any:
            return self.get(f"{theirs}.{name}", self.get(f"{own}.{name}", default))

        options = setting("attention_kwargs", {})
        if options not in ({}, {"extra_logit": 0}):
            self._settings.refuse(self._key(f"{own}.attention_kwargs"))
        self._bind(
            ours,
            num_heads=setting("num_heads", 8),
            d_kv=setting("key_value_size", 128),
            num_kv_heads=setting("num_memory_heads", 0) or None,
            shared_kv=setting("shared_kv", False),
            dropout_rate=setting("dropout_rate", 0.0),
            extra_logit=bool(options),
            scale_logits=not self.get("SelfAttention.fold_scaling_into_initializer", True),
        )
        buckets = self.get("SelfAttention.relative_attention_num_buckets", 32)
        if ours == "LocalAttention":
            self._bind(ours, radius=setting("radius", 128))
        if ours != "CrossAttention":
            key = self._key("SelfAttention.relative_attention_type")
            shared = self._settings.choice(
                key, {None: None, "bias": False, "bias_shared": True}, None
            )
            self._bind(ours, relative=None if shared is None else Gin("@RelativePositions()"))
            self._bind("RelativePositions", num_buckets=buckets, shared=bool(shared))

    def _feed_forward(self) -> None:
        key = self._key("DenseReluDense.activation")
        activation, gated = self._settings.choice(key, _ACTIVATIONS_AND_GATES, "relu")
        self._bind(
            "FeedForward",
            d_ff=self.get("DenseReluDense.hidden_size", 4096),
            activation=activation,
            gated=gated,
            use_bias=self.get("DenseReluDense.use_bias", False),
            dropout_rate=self.get("DenseReluDense.dropout_rate", 0.0),
        )

    def _layers(self) -> list[tuple[str, str | None]]:
        key, sublayers = self._key("make_layer_stack.layers"), {}
        layers: list[tuple[str, str | None]] = []
        for entry in self._settings.get(key):
            parts = entry if isinstance(entry, tuple) else (entry,)
            kinds = [x for x in parts if isinstance(x, str) and x in _LAYERS]
            names = [x for x in parts if isinstance(x, str) and not x.startswith("@")]
            if len(kinds) != 1 or len(kinds + names) != len(parts):
                self._settings.refuse(key)
                continue
            ours, name = _LAYERS[kinds[0]]
            if ours == "FeedForward":
                self._feed_forward()
            else:
                self._attention(kinds[0][1:], ours)
            sublayers[f"{name}_{len(layers)}" if name in sublayers else name] = ours
            layers.append((kinds[0][1:], next(iter(names), None)))
        listed = ", ".join(f"({name!r}, @{ours}())" for name, ours in sublayers.items())
        self._bind("Block", sublayers=Gin(f"[{listed}]"))
        return layers

    def read(self, variable_scope: str) -> Naming:
        for name, value in _FIXED.items():
            self.expect(name, value)
        epsilon, norm = (
            self.get("sublayer_rms_norm.epsilon", 1e-6),
            self.get("sublayer_rms_norm.name", "rms_norm"),
        )
        norms, dropout_rate = (norm, norm), self.get("sublayer_dropout.dropout_rate", 0.0)
        if (older_rate := self.get("LayerStack.dropout_rate", None)) is not None:
            norms, dropout_rate = ("layer_norm", "final_layer_norm"), older_rate
            epsilon = self.get("LayerStack.norm_epsilon", epsilon)
        for name, value in _SUBLAYERS.items():
            if self.get(name, value) != value and older_rate is None:
                self._settings.refuse(self._key(name))
        self._bind("Stack", num_layers=self.get("make_layer_stack.num_layers", 6))
        self._bind("Block", dropout_rate=dropout_rate)
        self._bind("RMSNorm", epsilon=epsilon)
        return Naming(
            variable_scope,
            tuple(self._layers()),
            self.get("make_layer_stack.block_scope", True),
            *norms,
        )

    def model_bindings(self) -> dict[str, Any]:
        self.get("Unitransformer.vocab_divisor", None)  # The checkpoint's shapes tell.
        return {
            "d_model": self.get("Unitransformer.d_model", 1024),
            "learned_positions": self.get("Unitransformer.positional_embedding", True),
            "max_length": self.get("Unitransformer.max_length", 512),
            "tie_output": self.get("Unitransformer.shared_embedding_and_softmax_weights", False),
            "label_smoothing": self.get("Unitransformer.label_smoothing", 0.0),
            "z_loss": self.get("Unitransformer.z_loss", 1e-4),
        }


_MACROS = {
    "d_ff": ("FeedForward.d_ff",),
    "num_heads": (".num_heads",),
    "d_kv": (".d_kv",),
    "num_layers": ("Stack.num_layers",),
    "dropout_rate": (".dropout_rate",),
}


def _through_macros(bindings: dict[str, Any]) -> dict[str, Any]:
    """So that `--gin_param dropout_rate=0` has its effect on an imported model too."""
    for macro, endings in _MACROS.items():
        names = [name for name in bindings if name.endswith(endings)]
        for name in names:
            if bindings[name] == bindings.setdefault(macro, bindings[name]):
                bindings[name] = Gin(f"%{macro}")
    return bindings


def mesh_recipe(settings: Settings) -> tuple[Recipe, dict[str, Naming]]:
    """And the naming of each of our stacks."""
    paired = any(name.startswith("encoder/") for name in settings.values)
    for part in "build_model", "MtfModel", "run":
        if settings.get(f"{part}.model_type", None):
            paired = settings.choice(f"{part}.model_type", {"bitransformer": True, "lm": False})
    settings.check()
    stacks = {"decoder": _Stack(settings, "", "")}
    if paired:
        stacks = {side: _Stack(settings, side, f"{side}/") for side in ("encoder", "decoder")}
        scopes = {side: settings.get(f"make_bitransformer.{side}_name", side) for side in stacks}
    else:
        scopes = {"decoder": settings.get("Unitransformer.name", "transformer")}
    namings = {side: stack.read(scopes[side]) for side, stack in stacks.items()}

    model = stacks["decoder"].model_bindings()
    if paired:
        settings.expect("make_bitransformer.bitransformer_cls", "@Bitransformer")
        encoder = stacks["encoder"].model_bindings()
        for name in "d_model", "learned_positions", "max_length":
            if encoder[name] != model[name] and (
                name != "max_length" or model["learned_positions"]
            ):
                raise UserError(
                    f"{settings.path}: the encoder and the decoder differ in {name}, which "
                    "mtf_lib cannot honour."
                )
        model["share_embedding"] = settings.get("Bitransformer.shared_embedding", True)
    bindings = {"d_model": model.pop("d_model"), "sequence_length": min(model["max_length"], 512)}
    if not model["learned_positions"]:
        model["max_length"] = max(model["max_length"], 4096)
    bindings |= {
        f"{'EncoderDecoder' if paired else 'LanguageModel'}.{k}": x for k, x in model.items()
    }
    for stack in stacks.values():
        bindings |= stack.bindings
    return Recipe(
        "models/t5.gin" if paired else "models/lm_base.gin", _through_macros(bindings)
    ), namings
