"""The gin file of each family, with small data that suits it."""

import numpy as np

from tests.families.pictures import OF_IMAGES

CLASSIFIERS = ["lstm_encoder", "text_cnn"]
OF_ARRAYS = ["gene_expression_conv", "graph_attention", "dense_message_pass"]
OF_PAIRS = [
    *("lstm_seq2seq", "lstm_seq2seq_attention", "lstm_seq2seq_bidirectional_encoder"),
    *(
        "lstm_seq2seq_attention_bidirectional_encoder",
        "lstm_area_attention",
        "byte_net",
        "slice_net",
    ),
    *("neural_gpu", "diagonal_neural_gpu", "shuffle_network", "residual_shuffle_exchange"),
    *("neural_stack_model", "neural_queue_model", "neural_deque_model", "transformer"),
    *(
        "transformer_relative",
        "transformer_area_attention",
        "transformer_revnet",
        "transformer_aux",
    ),
    *("transformer_memory", "transformer_neural_memory", "transformer_seq2edits", "transformer_lm"),
    *("neural_assistant", "similarity_transformer", "transformer_regressor"),
    *("transformer_ae", "transformer_nat", "transformer_vae_flow_prior", "cycle_gan"),
]
FAMILIES = [*CLASSIFIERS, *OF_ARRAYS, *OF_PAIRS]
ALL_FAMILIES = [*FAMILIES, *OF_IMAGES]


def data_for(name, folder):
    """Its targets serve as a text, a class and a number."""
    random = np.random.default_rng(0)
    if name not in OF_ARRAYS:
        (folder / "pairs.tsv").write_text("no\t0\nyes\t1\n" * 8)
        return folder / "pairs.tsv"
    if "gene" in name:
        arrays = {"bases": random.integers(5, size=(4, 8192)), "counts": np.full((4, 64, 1), 3.0)}
    else:
        nodes = random.integers(2, size=(4, 32))
        arrays = {"nodes": nodes, "edges": random.integers(2, size=(4, 32, 32)), "labels": nodes}
    np.savez(folder / "arrays.npz", **arrays)
    return folder / "arrays.npz"
