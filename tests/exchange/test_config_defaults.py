"""A setting that `config.json` leaves out, or sets to null, means what `transformers` takes."""

import dataclasses
import json

import pytest

from mtf_lib.exchange.hugging_face import resnet, vit
from mtf_lib.exchange.hugging_face.defaults import ALIASES, DEFAULTS, config_settings
from mtf_lib.exchange.hugging_face.families import FAMILIES, IMAGE_FAMILIES
from mtf_lib.exchange.hugging_face.reading import check_config
from mtf_lib.system.errors import UserError

BY_TYPE = {name: family for family in FAMILIES for name in family.model_types}
MODEL_TYPES = [*BY_TYPE, *IMAGE_FAMILIES]


def bindings(values):
    config = config_settings("config.json", values)
    if values["model_type"] in IMAGE_FAMILIES:
        found = IMAGE_FAMILIES[values["model_type"]].bindings(config)
    else:
        found = BY_TYPE[values["model_type"]].recipe(config, ()).bindings
    config.check()
    return found


def spelled_out(transformers, values):
    """The same config, with every setting as `transformers` has resolved it."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    resolved = json.loads(config.to_json_string(use_diff=False))
    return {name: x for name, x in resolved.items() if name != "rope_scaling"}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_defaults_and_aliases_are_those_of_transformers(transformers, model_type):
    theirs = transformers.AutoConfig.for_model(model_type)
    resolved = spelled_out(transformers, {"model_type": model_type})
    known = {name: getattr(theirs, name, None) for name in DEFAULTS[model_type]}
    known["sliding_window"] = getattr(
        type(theirs), "sliding_window", None
    )  # Before it is turned off.
    known["rope_theta"] = (resolved.get("rope_parameters") or {}).get("rope_theta")
    known = json.loads(json.dumps(known))
    assert DEFAULTS[model_type] == {name: known[name] for name in DEFAULTS[model_type]}
    their_aliases = [x for x in theirs.attribute_map.items() if "num_mtp_layers" not in x]
    assert set(map(frozenset, ALIASES.get(model_type, {}).items())) == set(
        map(frozenset, their_aliases)
    )
    assert bindings({"model_type": model_type}) == bindings(resolved)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_null_means_what_it_does_to_transformers(transformers, model_type):
    fields = dataclasses.fields(transformers.AutoConfig.for_model(model_type))
    compared = 0
    for name in {field.name for field in fields} | DEFAULTS[model_type].keys():
        values = {"model_type": model_type, name: None}
        try:
            resolved = spelled_out(transformers, values)
        except Exception:  # It takes no null there.
            continue
        if name == "rope_theta":  # It takes a null there, but then cannot build the model.
            continue
        assert bindings(values) == bindings(resolved), name
        compared += 1
    assert compared


def test_mistral_has_a_window_unless_its_config_says_null():
    assert bindings({"model_type": "mistral"})["LocalAttention.radius"] == 4096
    assert "LocalAttention.radius" not in bindings(
        {"model_type": "mistral", "sliding_window": None}
    )


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "gpt2", "n_head": 4, "num_attention_heads": 2},
        {"model_type": "gpt2", "max_position_embeddings": 16},
        {"model_type": "t5", "tie_word_embeddings": False, "head_dim": 4},
        {"model_type": "switch_transformers", "num_layers": 6},
        {"model_type": "mistral", "num_attention_heads": 16},
        {"model_type": "resnet", "num_labels": 3},
        {"model_type": "llama", "rope_scaling": LLAMA_3, "rope_theta": 100.0},
        {"model_type": "llama", "partial_rotary_factor": 1.0},
        {
            "model_type": "llama",
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        },
    ],
)
def test_settings_that_bear_on_each_other_resolve_as_in_transformers(transformers, values):
    assert bindings(values) == bindings(spelled_out(transformers, values))


def test_the_image_processors_defaults_are_those_of_transformers(transformers):
    theirs = transformers.ConvNextImageProcessorPil().to_dict()
    theirs = json.loads(json.dumps(theirs)) | {"size": theirs["size"]["shortest_edge"]}
    assert {name: theirs[name] for name in resnet.PROCESSOR_DEFAULTS} == resnet.PROCESSOR_DEFAULTS
    theirs = json.loads(json.dumps(transformers.ViTImageProcessorPil().to_dict()))
    assert {name: theirs[name] for name in vit.PROCESSOR_DEFAULTS} == vit.PROCESSOR_DEFAULTS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layer_types", ["full_attention"]),
        ("is_causal", False),
        ("transformers_weights", "other.safetensors"),
        ("sliding_window", 0),
        ("rope_scaling", "linear"),
    ],
)
def test_a_setting_that_would_give_another_model_is_refused(tmp_path, name, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", name: value}))
    with pytest.raises(UserError, match=name):
        check_config(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("qwen2", "layer_types", ["linear_attention"] * 32),
        ("qwen3", "rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        ("qwen3", "rope_scaling", {"rope_type": "default", "mrope_section": [1, 2]}),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("qwen3_moe", "quantization_config", {"quant_method": "fp8"}),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma2", "hidden_activation", "mish"),
        ("phi3", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("gpt_neo", "attention_types", [[["global", "linear"], 12]]),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "architectures", ["BertForQuestionAnswering"]),
        ("roberta", "is_decoder", True),
    ],
)
def test_a_family_refuses_by_name_what_it_cannot_honour(tmp_path, model_type, name, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, name: value}))
    with pytest.raises(UserError, match=f"cannot honour: {name} = "):
        check_config(tmp_path)
