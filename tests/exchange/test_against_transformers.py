"""These need the extra [peers], and download some small models."""

import importlib

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.commands import train
from tests.exchange.runs import decoded, run_logits, succeed
from tests.families import pictures
from tests.images import TILES, TINY_RESNET, train_on_images

pytestmark = pytest.mark.slow

SENTENCES = [
    "The house is wonderful.",
    "My brother bought 12 apples on Tuesday, and ate three of them.",
    "Where is the station?",
    "A café near the river stays open until midnight",
    "Snow fell all night, so the trains were late and the schools stayed closed for two days.",
]
TASKS = ["translate English to German: ", "translate English to French: ", "summarize: ", ""]
PROMPTS = [task + sentence for task in TASKS for sentence in SENTENCES]
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def transformers():
    importlib.import_module("torch").set_grad_enabled(False)
    return importlib.import_module("transformers")


def load(transformers, name):
    paired = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype="float32").eval()


def their_logits(model, inputs, source):
    tensor = importlib.import_module("torch").tensor
    if source is None:
        return [model(tensor([ids])).logits[0].numpy() for ids in inputs]
    return [
        model(tensor([given]), decoder_input_ids=tensor([ids])).logits[0].numpy()
        for ids, given in zip(inputs, source, strict=True)
    ]


def greedy(model, tokenizer, prompts, new_tokens=NEW_TOKENS):
    """The texts; the ids that the decoder has read; and those that the encoder has, if any."""
    texts, inputs, source = [], [], []
    for prompt in prompts:
        given = tokenizer(prompt, return_tensors="pt")
        (ids,) = model.generate(**given, do_sample=False, max_new_tokens=new_tokens).tolist()
        source.append(given.input_ids[0].tolist())
        inputs.append(ids)
        new = ids if model.config.is_encoder_decoder else ids[len(source[-1]) :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return texts, inputs, source if model.config.is_encoder_decoder else None


def largest_difference(ours, theirs):
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("google-t5/t5-small", "model:2"),
        ("google/flan-t5-small", "model:2"),
        ("distilbert/distilgpt2", "batch:2,model:2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model:3"),
        ("EleutherAI/gpt-neo-125m", "model:2"),
        ("EleutherAI/pythia-70m", "batch:2,model:2"),
    ],
)
def test_a_pretrained_model_gives_the_same_logits_and_text(transformers, tmp_path, name, mesh):
    succeed("import", f"--from={name}", f"--model_dir={tmp_path}/run")
    model, tokenizer = load(transformers, name), transformers.AutoTokenizer.from_pretrained(name)
    texts, inputs, source = greedy(model, tokenizer, PROMPTS)
    expected = their_logits(model, inputs, source)
    tolerance = 1e-3
    if "pythia" in name:  # Its logits pass 1,000, and their own float32 is far from their float64.
        exact = their_logits(load(transformers, name).double(), inputs, source)
        print(name, "float64", rounding := largest_difference(expected, exact))
        tolerance = 2 * rounding
    for placed in "batch:1", mesh:
        found = run_logits(tmp_path / "run", inputs, source, placed)
        print(name, placed, difference := largest_difference(found, expected))
        assert difference < tolerance
        more = [f"--mesh={placed}", f"--max_new_tokens={NEW_TOKENS}", "--temperature=0"]
        assert decoded(tmp_path / "run", PROMPTS, *more) == texts

    succeed("export", f"--model_dir={tmp_path}/run", f"--output={tmp_path}/out")
    again = load(transformers, tmp_path / "out")
    assert largest_difference(their_logits(again, inputs, source), expected) < 1e-5
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert greedy(again, tokenizer, PROMPTS[:3])[0] == texts[:3]


T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 4, "decoder_start_token_id": 0}
T5 |= {"num_layers": 4, "num_decoder_layers": 2, "relative_attention_max_distance": 20}
SWITCH = T5 | {"num_experts": 4, "num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2}
LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mt5", T5),
        ("switch_transformers", SWITCH),
        ("switch_transformers", SWITCH | {"tie_word_embeddings": False}),
        ("llama", LLAMA),
        ("llama", LLAMA | {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
        ("mistral", LLAMA | {"sliding_window": 5, "tie_word_embeddings": True}),
    ],
)
def test_a_random_model_goes_in_and_out(transformers, tmp_path, kind, settings):
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, **settings)
    paired = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    for parameter in model.parameters():  # No norm stays at 1, and no bias at 0.
        parameter += parameter.clone().normal_(0, 0.1)
    model.save_pretrained(tmp_path / "in")

    draws = np.random.default_rng(0)
    inputs, source = ([draws.integers(2, 300, n).tolist() for n in (40, 7)] for _ in range(2))
    source = source if paired else None
    expected = their_logits(model, inputs, source)
    succeed("import", f"--from={tmp_path}/in", f"--model_dir={tmp_path}/run", "--vocab=bytes")
    for mesh in "", "batch:2,model:2":
        found = run_logits(tmp_path / "run", inputs, source, mesh)
        print(kind, mesh, difference := largest_difference(found, expected))
        assert difference < 1e-4

    succeed("export", f"--model_dir={tmp_path}/run", f"--output={tmp_path}/out")
    again = their_logits(load(transformers, tmp_path / "out"), inputs, source)
    assert largest_difference(again, expected) < 1e-5


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        ("t5", "--vocab=bytes"),
        ("llama", "--vocab=bytes"),
        ("t5", "--vocab=40"),
        ("gpt2", "--vocab=40"),
        ("t5_switch", "--gin_param=EncoderDecoder.tie_output=False"),
    ],
)
def test_a_model_trained_here_gives_the_same_text(
    transformers, tmp_path, pairs_file, model, setting
):
    settings = [
        f"--gin_file=models/{model}.gin",
        setting,
        "--gin_param=num_layers=2",
        "--steps=100",
    ]
    run = train(tmp_path / "run", pairs_file, *settings, "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    prompts = ["after 8", "after 1000", "after  27"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    texts, *_ = greedy(load(transformers, tmp_path / "out"), tokenizer, prompts, 4)
    assert decoded(run, prompts, "--temperature=0", "--max_new_tokens=4") == texts
    assert any(texts)


@pytest.mark.parametrize(
    ("name", "processor", "size", "split"),
    [
        ("microsoft/resnet-50", "ConvNext", "25,557,032", TILES),
        ("google/vit-base-patch16-224", "ViT", "86,567,656", ["--mesh=batch:2,model:2"]),
    ],
    ids=["resnet", "vit"],
)
def test_a_classifier_of_images_gives_the_same_logits_split(
    name, processor, size, split, transformers, tmp_path
):
    """From JPEG files, of which one is upright."""
    paths = [tmp_path / "a.jpg", tmp_path / "b.jpg"]
    china, flower = load_sample_images().images
    for path, photo in zip(paths, (china, flower[:, 150:480]), strict=True):
        Image.fromarray(photo).save(path)
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name)
    expected = model(**processor(list(map(Image.open, paths)), return_tensors="pt")).logits.numpy()

    assert size in succeed("import", f"--from={name}", f"--model_dir={tmp_path}/run").err
    command = "classify", f"--model_dir={tmp_path}/run", "--logits", "--input", *paths
    found = succeed(*command, *split).records
    print(name, difference := largest_difference([x["logits"] for x in found], expected))
    assert difference < 1e-3
    assert [x["output"] for x in found] == [model.config.id2label[n] for n in expected.argmax(1)]


@pytest.mark.parametrize("processor", ["ConvNext", "ViT"])
def test_an_exported_classifier_of_images_loads(processor, transformers, image_folders, tmp_path):
    run, folder = tmp_path / "run", tmp_path / "exported"
    if processor == "ViT":
        pictures.train("vit", run, image_folders, more=["image_size=12"])
    else:
        settings = (
            "--gin_param=ResNet.stem='imagenet'",
            "--gin_param=image_size=12",
            "--mesh=batch:1",
        )
        train_on_images(run, image_folders, *TINY_RESNET, *settings)
    succeed("export", f"--model_dir={run}", f"--output={folder}")
    paths = sorted(image_folders.glob("*/*.png"))[::4]
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    processor = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(folder)
    expected = model(**processor(list(map(Image.open, paths)), return_tensors="pt")).logits.numpy()
    found = succeed("classify", f"--model_dir={run}", "--logits", "--input", *paths).records
    assert largest_difference([x["logits"] for x in found], expected) < 1e-4
    assert [x["output"] for x in found] == [model.config.id2label[n] for n in expected.argmax(1)]
