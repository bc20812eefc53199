"""Trains a small model of each of Tensor2Tensor's sequence families, and gives held-out figures.

python benchmarks/families.py [NAME ...]
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import as_the_command  # noqa: F401
from family_tasks import data
from learning import mtf

SMALL = (
    "d_model=64 d_ff=128 num_heads=4 d_kv=16 num_layers=1 dropout_rate=0.0 batch_size=32 "
    "sequence_length=24 learning_rate=0.004 warmup_steps=50 Update.clip_norm=1.0 "
    "Schedule.factors='linear_warmup*linear_decay' Schedule.decay_fraction=0.5"
)


@dataclass(frozen=True)
class Check:
    """A model's gin file, its task, and bindings that go over `SMALL`.

    Attributes:
        longer: Lengths, beyond those of training, at which it is also evaluated.
    """

    model: str
    task: str
    steps: int
    bindings: str = ""
    metric: str = "sequence_accuracy"
    longer: tuple[int, ...] = ()


BITS = "binary_addition#1-9"
SUMS = "d_model=36 sequence_length=20 batch_size=16 learning_rate=0.008 dropout_rate=0.05"
SHUFFLES = "d_model=48 sequence_length=16"
PACKED = "batch_size=16 num_layers=2 EncoderDecoder.embedding_stddev=0.125"
UNIVERSAL = (
    "batch_size=16 num_layers=2 UniversalStack.halting=False SelfAttention.scale_logits=True"
)
SCHEDULED = "Run.objective=@ScheduledSampling() ScheduledSampling.warmup_steps=1200"
MEMORY = (
    "batch_size=16 sequence_length=17 num_layers=2 chunk_size=8 RelativeVectors.max_distance=16"
)
STACK = (
    "sequence_length=13 d_model=16 NeuralStack.units=64 NeuralStack.slot_size=16 learning_rate=0.01"
)
GRAPH = "num_layers=3 d_model=32 MessagePassing.num_nodes=16"
GENES = "d_model=16 num_layers=2 GeneExpression.num_bins=4 GeneExpression.window=4"
SLICES = "d_model=48 SliceNet.encoder_layers=1 SliceNet.windows=[3,3,5,5] SliceNet.groups=[1]"
CYCLE = (
    "d_model=32 num_layers=0 sequence_length=13 batch_size=64 learning_rate=0.003 "
    "CycleGAN.cycle_weight=0.3"
)
CHECKS = {
    "lstm": Check("lstm_seq2seq", "reverse", 800),
    "lstm_attention": Check("lstm_seq2seq_attention", "reverse", 800),
    "lstm_areas": Check("lstm_area_attention", "reverse", 800),
    "lstm_encoder": Check("lstm_encoder", "trigram", 300, metric="accuracy"),
    "text_cnn": Check("text_cnn", "trigram", 200, "TextCNN.num_filters=16", "accuracy"),
    "byte_net": Check("byte_net", "shift", 300, "d_model=32"),
    "slice_net": Check("slice_net", "shift", 500, SLICES),
    "neural_gpu": Check("neural_gpu", BITS, 4000, SUMS, longer=(10, 20, 40)),
    "diagonal": Check("diagonal_neural_gpu", BITS, 4000, SUMS, longer=(10, 20, 40)),
    "shuffle": Check("shuffle_network", "reverse#1-15", 2000, SHUFFLES, longer=(31,)),
    "residual_shuffle": Check(
        "residual_shuffle_exchange", "reverse#1-15", 3000, SHUFFLES, longer=(31,)
    ),
    "short_lstm": Check("lstm_seq2seq", "reverse#3-12", 1000, "sequence_length=13", longer=(24,)),
    "stack": Check("neural_stack_model", "reverse#3-12", 1000, STACK, longer=(24,)),
    "queue": Check("neural_queue_model", "copy#3-12", 1000, STACK, longer=(24,)),
    "deque": Check("neural_deque_model", "reverse#3-12", 1000, STACK, longer=(24,)),
    "no_memory": Check("transformer_memory", "copy#8", 400, f"{MEMORY} memory_size=0", "accuracy"),
    "memory": Check("transformer_memory", "copy#8", 400, MEMORY, "accuracy"),
    "neural_memory": Check("transformer_neural_memory", "copy#8", 1000, MEMORY, "accuracy"),
    "transformer": Check("transformer", "reverse", 1200, PACKED),
    "relative": Check("transformer_relative", "reverse", 1200, PACKED),
    "areas": Check("transformer_area_attention", "reverse", 1200, PACKED),
    "cells": Check("nas_seq2_seq", "reverse", 1200, PACKED),
    "reversible": Check("transformer_revnet", "reverse", 1200, PACKED),
    "auxiliary": Check("transformer_aux", "reverse", 1200, PACKED),
    "universal": Check("universal", "reverse", 2400, UNIVERSAL),
    **{
        f"{gate}_gate": Check(
            "universal", "reverse", 2400, f"{UNIVERSAL} UniversalStack.gate='{gate}'"
        )
        for gate in ("highway", "skip", "gru", "lstm", "depth")
    },
    "scheduled_sampling": Check("transformer", "reverse", 1200, f"{PACKED} {SCHEDULED}"),
    "diet_adam": Check("transformer", "reverse", 1200, f"{PACKED} Update.optimizer=@DietAdam()"),
    "yellowfin": Check(
        "transformer", "reverse", 1200, f"{PACKED} Update.optimizer=@YellowFin() learning_rate=1.0"
    ),
    "edits": Check("transformer_seq2edits", "correction", 600, "sequence_length=28"),
    "facts": Check("neural_assistant", "facts", 800, "sequence_length=16 target_length=3"),
    "similarity": Check("similarity_transformer", "shift", 300, metric="accuracy"),
    "regressor": Check("transformer_regressor", "balance", 300, metric="r_squared"),
    "genes": Check("gene_expression_conv", "motifs", 600, GENES, "pearson"),
    "cycle_gan": Check("cycle_gan", "unpaired", 2500, CYCLE, "accuracy"),
    "graph_attention": Check("graph_attention", "reachable", 500, GRAPH, "accuracy"),
    "dense_messages": Check("dense_message_pass", "reachable", 500, GRAPH, "accuracy"),
}


def figures(check: Check, seed: int, folder: Path) -> dict[str, float]:
    """The check's metric on held-out data of its task, and at each longer length."""
    run = f"--model_dir={tempfile.mkdtemp(dir=folder)}", "--mesh=batch:1"
    mtf(
        *("train", *run, f"--gin_file=models/{check.model}.gin", f"--steps={check.steps}"),
        *(f"--data={data(check.task, 'train', folder)}", f"--seed={seed}"),
        *(f"--gin_param={x}" for x in f"{SMALL} {check.bindings}".split()),
    )
    tasks = {check.task: ()}
    for length in check.longer:
        room = 2 * length + 2 if check.task == BITS else length + 1
        tasks[f"{check.task.partition('#')[0]}#{length}"] = (f"--gin_param=sequence_length={room}",)
    results = {}
    for task, more in tasks.items():
        output = mtf("eval", *run, f"--data={data(task, 'held_out', folder)}", "--no_decode", *more)
        results[task] = round(json.loads(output)[check.metric], 3)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or CHECKS:
            start = time.monotonic()
            results = figures(CHECKS[name], options.seed, Path(folder))
            seconds = time.monotonic() - start
            print(f"{name}: {CHECKS[name].metric} {results}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
