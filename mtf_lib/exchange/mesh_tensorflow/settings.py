"""Translating the gin settings of Mesh TensorFlow's Unitransformer and Bitransformer to ours."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mtf_lib.exchange.settings import ForeignSettings, Gin, Recipe
from mtf_lib.system.errors import UserError

# A setting of one of these that is not read here might change what the model computes.
MODEL_PARTS = frozenset(
    {
        "Unitransformer",
        "Bitransformer",
        "make_bitransformer",
        "make_layer_stack",
        "LayerStack",
        "SelfAttention",
        "LocalSelfAttention",
        "EncDecAttention",
        "DenseReluDense",
        "VocabEmbedding",
        "get_vocab_embedding_cls",
        "unit_scaling_convention",
        "sublayer_rms_norm",
        "attention",
        "enc_dec_attention",
        "enc_dec_attention_bias",
        "attention_params",
    }
)
_ACTIVATIONS = ("relu", "gelu", "swish")
# Each way to write DenseReluDense.activation, and our (activation, gated) for it.
_ACTIVATIONS_AND_GATES: dict[Any, tuple[str, bool]] = {
    **{name: (name, False) for name in _ACTIVATIONS},
    **{(name,): (name, False) for name in _ACTIVATIONS},
    **{(name, "linear"): (name, True) for name in _ACTIVATIONS},
}
_NORM = "@sublayer_rms_norm"
_DROPOUT = "@sublayer_dropout"
# The one arrangement of norms, dropout and residuals that can be imported.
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
# Settings that can be imported with only one value.
_REQUIRED_VALUES = {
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
# They matter only to upstream's training, or to a feature that _REQUIRED_VALUES keeps off.
TRAINING_ONLY = frozenset(
    {
        "LayerStack.recompute_grads",
        "Unitransformer.loss_denominator",
        "Unitransformer.loss_fn",
        "Unitransformer.loss_on_targets_only",
        "Unitransformer.token_dropout_rate",
        "SelfAttention.z_loss_coeff",
        "SelfAttention.hyperprompt_mtlshare",
        "SelfAttention.hyperprompt_task_num",
    }
)
# Each of their layers, and our (class, name of the sublayer) for it.
_LAYERS = {
    "@SelfAttention": ("SelfAttention", "attention"),
    "@LocalSelfAttention": ("LocalAttention", "attention"),
    "@EncDecAttention": ("CrossAttention", "cross_attention"),
    "@DenseReluDense": ("FeedForward", "feed_forward"),
}


class TheirSublayer(NamedTuple):
    """An entry of `make_layer_stack.layers`: a class, and the name that it was given, if any."""

    class_name: str
    given_name: str | None


@dataclass(frozen=True)
class StackNaming:
    """How one of their stacks names its variables.

    Attributes:
        scope: The variable scope of the whole stack.
        layers: The sublayers of a block.
        block_scope: Whether each block has a scope. If not, sublayers are numbered across blocks.
        norm: The scope of the norm inside a sublayer.
        final_norm: The scope of the norm after the last block.
    """

    scope: str
    layers: tuple[TheirSublayer, ...]
    block_scope: bool
    norm: str
    final_norm: str

    def sublayer_scope(self, block: int, position: int) -> str:
        """The variable scope of the sublayer at `position` in the block with this number."""
        number = position if self.block_scope else block * len(self.layers) + position
        name = self.layers[position].given_name or f"layer_{number:03d}"
        if self.block_scope:
            return f"{self.scope}/block_{block:03d}/{name}"
        return f"{self.scope}/{name}"


class _StackTranslator:
    """Reads their settings for one stack, and collects ours in `bindings`.

    `scope` is their gin scope for the stack, and `our_prefix` starts each of our bindings' names.
    """

    def __init__(self, settings: ForeignSettings, scope: str, our_prefix: str) -> None:
        """Prepares to translate the Mesh TensorFlow `settings` of one stack of layers into ours.

        `scope` is the stack's gin scope there, such as "encoder". `our_prefix`, such as "encoder/",
        starts the name of each binding that results.
        """
        self._settings = settings
        self._scope = scope
        self._our_prefix = our_prefix
        self.bindings: dict[str, Any] = {}

    def _key(self, name: str) -> str:
        """The gin key for the setting `name`: under this stack's scope, if it is bound there."""
        scoped = f"{self._scope}/{name}"
        self._settings.ignore([name])  # An overridden binding is not one that was passed over.
        return scoped if scoped in self._settings.values else name

    def _get(self, name: str, default: Any) -> Any:
        """The value of a setting in the imported gin config, as it applies to this stack."""
        return self._settings.get(self._key(name), default)

    def _bind(self, our_class: str, **values: Any) -> None:
        """Adds a binding for each parameter in `values` of one of our classes."""
        for name, value in values.items():
            self.bindings[f"{self._our_prefix}{our_class}.{name}"] = value

    def _bind_attention(self, their_class: str, our_class: str) -> None:
        """Adds gin bindings for `our_class` of attention, from Mesh TensorFlow's `their_class`."""
        # Cross-attention passes its arguments on to self-attention, and so takes its settings.
        fallback_class = their_class if their_class == "LocalSelfAttention" else "SelfAttention"

        def setting(name: str, default: Any) -> Any:
            """A parameter's value for `their_class`, or else for its fallback class."""
            fallback = self._get(f"{fallback_class}.{name}", default)
            return self._get(f"{their_class}.{name}", fallback)

        options = setting("attention_kwargs", {})
        if options not in ({}, {"extra_logit": 0}):
            self._settings.refuse(self._key(f"{fallback_class}.attention_kwargs"))
        self._bind(
            our_class,
            num_heads=setting("num_heads", 8),
            d_kv=setting("key_value_size", 128),
            num_kv_heads=setting("num_memory_heads", 0) or None,
            shared_kv=setting("shared_kv", False),
            dropout_rate=setting("dropout_rate", 0.0),
            extra_logit=bool(options),
            scale_logits=not self._get("SelfAttention.fold_scaling_into_initializer", True),
        )
        buckets = self._get("SelfAttention.relative_attention_num_buckets", 32)
        if our_class == "LocalAttention":
            self._bind(our_class, radius=setting("radius", 128))
        if our_class != "CrossAttention":
            key = self._key("SelfAttention.relative_attention_type")
            shared = self._settings.choice(
                key, {None: None, "bias": False, "bias_shared": True}, None
            )
            self._bind(our_class, relative=None if shared is None else Gin("@RelativePositions()"))
            self._bind("RelativePositions", num_buckets=buckets, shared=bool(shared))

    def _bind_feed_forward(self) -> None:
        """Adds gin bindings for our `FeedForward`, from Mesh TensorFlow's `DenseReluDense`."""
        key = self._key("DenseReluDense.activation")
        activation, gated = self._settings.choice(key, _ACTIVATIONS_AND_GATES, "relu")
        self._bind(
            "FeedForward",
            d_ff=self._get("DenseReluDense.hidden_size", 4096),
            activation=activation,
            gated=gated,
            use_bias=self._get("DenseReluDense.use_bias", False),
            dropout_rate=self._get("DenseReluDense.dropout_rate", 0.0),
        )

    def _bind_sublayers(self) -> list[TheirSublayer]:
        """Adds our gin bindings for the sublayers that Mesh TensorFlow's config lists for a block.

        Returns each one's class and given name there, from which its variables' names follow.
        """
        key = self._key("make_layer_stack.layers")
        our_classes: dict[str, str] = {}  # By our name for the sublayer.
        their_sublayers: list[TheirSublayer] = []
        for entry in self._settings.get(key):
            # An entry is a reference to a class, or a tuple of one with a name.
            parts = entry if isinstance(entry, tuple) else (entry,)
            strings = [part for part in parts if isinstance(part, str)]
            references = [part for part in strings if part in _LAYERS]
            given_names = [part for part in strings if not part.startswith("@")]
            if len(references) != 1 or len(references + given_names) != len(parts):
                self._settings.refuse(key)
                continue
            (reference,) = references
            their_class = reference.removeprefix("@")
            our_class, our_name = _LAYERS[reference]
            if our_class == "FeedForward":
                self._bind_feed_forward()
            else:
                self._bind_attention(their_class, our_class)
            if our_name in our_classes:
                our_name = f"{our_name}_{len(their_sublayers)}"
            our_classes[our_name] = our_class
            given_name = given_names[0] if given_names else None
            their_sublayers.append(TheirSublayer(their_class, given_name))
        listed = ", ".join(f"({name!r}, @{our_class}())" for name, our_class in our_classes.items())
        self._bind("Block", sublayers=Gin(f"[{listed}]"))
        return their_sublayers

    def translate(self, variable_scope: str) -> StackNaming:
        """Translates Mesh TensorFlow's settings of one stack of layers into our gin `bindings`.

        Returns how the imported checkpoint names the stack's variables, under `variable_scope`.
        """
        for name, value in _REQUIRED_VALUES.items():
            self._settings.expect(self._key(name), value)
        epsilon = self._get("sublayer_rms_norm.epsilon", 1e-6)
        norm = final_norm = self._get("sublayer_rms_norm.name", "rms_norm")
        dropout_rate = self._get("sublayer_dropout.dropout_rate", 0.0)
        # Upstream's older interface sets dropout on the LayerStack, and names the norms otherwise.
        legacy_rate = self._get("LayerStack.dropout_rate", None)
        if legacy_rate is not None:
            norm = "layer_norm"
            final_norm = "final_layer_norm"
            dropout_rate = legacy_rate
            epsilon = self._get("LayerStack.norm_epsilon", epsilon)
        for name, value in _SUBLAYERS.items():
            if self._get(name, value) != value and legacy_rate is None:
                self._settings.refuse(self._key(name))
        self._bind("Stack", num_layers=self._get("make_layer_stack.num_layers", 6))
        self._bind("Block", dropout_rate=dropout_rate)
        self._bind("RMSNorm", epsilon=epsilon)
        return StackNaming(
            scope=variable_scope,
            layers=tuple(self._bind_sublayers()),
            block_scope=self._get("make_layer_stack.block_scope", True),
            norm=norm,
            final_norm=final_norm,
        )

    def model_bindings(self) -> dict[str, Any]:
        """The settings of Mesh TensorFlow's Unitransformer, by our model's parameter names."""
        self._get("Unitransformer.vocab_divisor", None)  # The checkpoint's shapes tell.
        return {
            "d_model": self._get("Unitransformer.d_model", 1024),
            "learned_positions": self._get("Unitransformer.positional_embedding", True),
            "max_length": self._get("Unitransformer.max_length", 512),
            "tie_output": self._get("Unitransformer.shared_embedding_and_softmax_weights", False),
            "label_smoothing": self._get("Unitransformer.label_smoothing", 0.0),
            "z_loss": self._get("Unitransformer.z_loss", 1e-4),
        }


# Our gin macros, and how the names of the bindings that each one stands for end.
_MACROS = {
    "d_ff": ("FeedForward.d_ff",),
    "num_heads": (".num_heads",),
    "d_kv": (".d_kv",),
    "num_layers": ("Stack.num_layers",),
    "dropout_rate": (".dropout_rate",),
}


def _route_through_macros(bindings: dict[str, Any]) -> None:
    """Rewrites bindings to use our macros, so that `--gin_param dropout_rate=0` has its effect.

    A macro takes the value of its first binding. Bindings with another value keep theirs.
    """
    for macro, endings in _MACROS.items():
        names = [name for name in bindings if name.endswith(endings)]
        for name in names:
            macro_value = bindings.setdefault(macro, bindings[name])
            if bindings[name] == macro_value:
                bindings[name] = Gin(f"%{macro}")


def _has_encoder(settings: ForeignSettings) -> bool:
    """Whether the model is a Bitransformer, by its model_type or else by its gin scopes."""
    has_encoder = any(name.startswith("encoder/") for name in settings.values)
    for part in "build_model", "MtfModel", "run":
        key = f"{part}.model_type"
        if settings.get(key, None):
            has_encoder = settings.choice(key, {"bitransformer": True, "lm": False})
    settings.check()
    return has_encoder


def _check_stacks_agree(encoder: dict[str, Any], decoder: dict[str, Any], path: str) -> None:
    """Refuses an import whose encoder and decoder differ in a setting that ours share.

    `encoder` and `decoder` are their settings by name, and `path` is the gin file, for the message.
    """
    names = ["d_model", "learned_positions"]
    if decoder["learned_positions"]:
        names.append("max_length")
    for name in names:
        if encoder[name] != decoder[name]:
            raise UserError(
                f"{path}: the encoder and the decoder differ in {name}, which "
                "mtf_lib cannot honour."
            )


def mesh_recipe(settings: ForeignSettings) -> tuple[Recipe, dict[str, StackNaming]]:
    """Translates a Mesh TensorFlow run's `operative_config.gin` into our gin file and bindings.

    Returns:
        Our recipe for the model, and how their checkpoint names the variables of its "decoder"
        and, if it has one, its "encoder".
    """
    has_encoder = _has_encoder(settings)
    if has_encoder:
        sides = ("encoder", "decoder")
        stacks = {side: _StackTranslator(settings, side, f"{side}/") for side in sides}
        scopes = {side: settings.get(f"make_bitransformer.{side}_name", side) for side in sides}
    else:
        stacks = {"decoder": _StackTranslator(settings, scope="", our_prefix="")}
        scopes = {"decoder": settings.get("Unitransformer.name", "transformer")}
    namings = {side: stack.translate(scopes[side]) for side, stack in stacks.items()}

    model = stacks["decoder"].model_bindings()
    if has_encoder:
        settings.expect("make_bitransformer.bitransformer_cls", "@Bitransformer")
        _check_stacks_agree(stacks["encoder"].model_bindings(), model, settings.path)
        model["share_embedding"] = settings.get("Bitransformer.shared_embedding", True)
    bindings = {"d_model": model.pop("d_model"), "sequence_length": min(model["max_length"], 512)}
    if not model["learned_positions"]:  # With no table of positions, longer texts can be read.
        model["max_length"] = max(model["max_length"], 4096)
    model_class = "EncoderDecoder" if has_encoder else "LanguageModel"
    bindings |= {f"{model_class}.{name}": value for name, value in model.items()}
    for stack in stacks.values():
        bindings |= stack.bindings
    _route_through_macros(bindings)
    gin_file = "models/t5.gin" if has_encoder else "models/lm_base.gin"
    return Recipe(gin_file, bindings), namings
