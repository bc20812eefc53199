"""Has Tensor2Tensor 1.15.7 itself write what the tests compare with. It needs Python 3.7.

run_tensor2tensor.py fixtures FOLDER          writes tests/exchange/tensor2tensor anew
run_tensor2tensor.py encode VOCABULARY FILE   prints the ids of each text in a JSON list
"""

# ruff: noqa: B905

# ruff: noqa: RUF005

import json
import os
import sys

os.environ["NO_GCE_CHECK"] = "True"

import numpy as np
import tensorflow as tf
from tensor2tensor.data_generators import generator_utils, problem_hparams, text_encoder
from tensor2tensor.models import transformer

PAIRS = [
    ["one and two", "make three, or 3"],
    ["a_b \\ caf\u00e9", "x"],
    ["seven", "and one more make  eight."],
]
TEXT = [f"{n} and one make {n + 1}, or_so  they say." for n in range(60)]
SMALL = {"hidden_size": 8, "filter_size": 12, "num_heads": 2, "num_hidden_layers": 2}
SEPARATE = {"shared_embedding_and_softmax_weights": False}
MODELS = {
    "pre_norm": {"symbol_modality_num_shards": 12, "vocab_divisor": 16},
    "post_norm": {
        "layer_preprocess_sequence": "none",
        "layer_postprocess_sequence": "dan",
        "attention_key_channels": 4,
        "num_encoder_layers": 1,
        "norm_epsilon": 1e-3,
        **SEPARATE,
    },
    "relative": {
        "pos": None,
        "self_attention_type": "dot_product_relative",
        "max_relative_position": 2,
        "shared_embedding": True,
        "use_target_space_embedding": False,
        "num_hidden_layers": 1,
        **SEPARATE,
    },
    "language_model": {"pos": "emb", "max_length": 32, "multiply_embedding_mode": "none"},
}
TARGET_SPACE = 8


def padded(rows):
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows])[..., None, None]


def write_model(folder, settings, encoder):
    hparams = transformer.transformer_base()
    hparams.override_from_dict({**SMALL, "symbol_modality_num_shards": 2})
    for name, value in settings.items():
        setattr(hparams, name, value)
    as_json = hparams.to_json()
    problem = problem_hparams.test_problem_hparams(encoder.vocab_size, encoder.vocab_size, hparams)
    inputs, targets = (padded([encoder.encode(x) + [1] for x in side]) for side in zip(*PAIRS))
    with tf.Graph().as_default(), tf.Session() as session:
        features = {"targets": tf.constant(targets), "target_space_id": tf.constant(TARGET_SPACE)}
        if "language" in folder:
            del problem.modality["inputs"]
        else:
            features["inputs"] = tf.constant(inputs)
        hparams.problem_hparams = problem
        logits, _ = transformer.Transformer(hparams, tf.estimator.ModeKeys.EVAL, problem)(features)
        random = np.random.RandomState(0)
        for variable in tf.trainable_variables():
            is_scale = "norm_scale" in variable.name
            variable.load(random.normal(is_scale, 0.4, variable.shape.as_list()), session)
        session.run(tf.train.get_or_create_global_step().initializer)
        os.makedirs(folder)
        saver = tf.train.Saver(save_relative_paths=True)
        saver.save(session, f"{folder}/model.ckpt", 1, write_meta_graph=False)
        log_p = session.run(tf.nn.log_softmax(logits))[:, :, 0, 0]
    with open(f"{folder}/hparams.json", "w") as file:
        file.write(as_json)
    rows = zip(log_p, targets[..., 0, 0])
    return [[float(x[t]) for x, t in zip(of_row, ids) if t] for of_row, ids in rows]


def write_records(folder, encoder):
    def pairs():
        return (
            {"inputs": encoder.encode(a) + [1], "targets": encoder.encode(b) + [1]}
            for a, b in PAIRS
        )

    kinds = {
        "pairs": pairs(),
        "packed": generator_utils.pack_examples(pairs(), True, 64, spacing=2),
        "documents": ({"inputs": [0], "targets": x["targets"]} for x in pairs()),
        "classes": ({"inputs": x["inputs"], "targets": [n % 2]} for n, x in enumerate(pairs())),
    }
    for name, examples in kinds.items():
        generator_utils.generate_files(
            examples, generator_utils.train_data_filenames(name, folder, 1)
        )


def fixtures(folder):
    os.makedirs(folder)
    counts = {}
    for run in (x for line in TEXT for x in text_encoder.tokenizer.encode(line)):
        counts[run] = counts.get(run, 0) + 1
    encoder = text_encoder.SubwordTextEncoder()
    encoder.build_from_token_counts(counts, min_count=5)
    encoder.store_to_file(f"{folder}/vocab.subwords")
    write_records(folder, encoder)
    expected = {"text": TEXT, "pairs": PAIRS, "ids": [list(map(encoder.encode, x)) for x in PAIRS]}
    for name, settings in MODELS.items():
        expected[name] = write_model(f"{folder}/{name}", settings, encoder)
    with open(f"{folder}/expected.json", "w") as file:
        json.dump(expected, file)


def encode(vocabulary, path):
    encoder = text_encoder.SubwordTextEncoder(vocabulary)
    with open(path) as file:
        print(json.dumps(list(map(encoder.encode, json.load(file)))))


if __name__ == "__main__":
    {"fixtures": fixtures, "encode": encode}[sys.argv[1]](*sys.argv[2:])
