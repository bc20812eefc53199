"""An optimizer of your own, Lion (Chen et al., 2023), and a callback that ends training early.

Lion trains the blocks, and AdamW the rest. The callback samples from the model as it learns. The
optimizer's state is split over the mesh as each weight is, with no code of its own for that.
"""

import sys
import tempfile
from dataclasses import dataclass

import mtf_lib
from mtf_lib import mtf, parts

RHYME = "row, row, row your boat"


@dataclass(frozen=True)
class Lion(mtf_lib.Optimizer):
    """Steps by the sign of a blend of the gradient and its moving average."""

    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.01

    def change(self, weight, gradient, slots, clock):
        momentum = slots.get("momentum", like=gradient)
        slots.set("momentum", momentum * self.beta2 + gradient * (1 - self.beta2))
        direction = mtf.sign(momentum * self.beta1 + gradient * (1 - self.beta1))
        if slots.variable.is_matrix:
            direction += weight * self.weight_decay
        return direction * clock.learning_rate


def stop_once_it_knows_the_rhyme(metrics, run):
    """Is called at each logged step, with the weights of that step."""
    text = "row" + run.sample("row", max_new_tokens=24, temperature=0)
    print(f"step {metrics['step']}: loss {metrics['loss']:.3f}, {text!r}")
    return text == RHYME


def small_model():
    attention = parts.SelfAttention(num_heads=2, d_kv=16)
    block = parts.Block([("attention", attention), ("feed_forward", parts.FeedForward(64))])
    return parts.LanguageModel(
        vocab_size=258, max_length=32, d_model=32, decoder=parts.Stack(block, num_layers=1)
    )


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()
    # Lion takes a step of the same size for every weight, and so wants a smaller rate.
    optimizer = parts.ByPattern([("decoder/block_*", Lion(), 0.2), ("*", parts.AdamW())])
    update = parts.Update(optimizer, parts.Schedule("constant", 0.02))
    with mtf_lib.Trainer(small_model(), folder, "batch:2,model:2", update=update) as trainer:
        metrics = trainer.train(
            {"text": [RHYME]}, steps=1000, log_every=20, callbacks=[stop_once_it_knows_the_rhyme]
        )
    print(f"stopped at step {metrics[-1]['step']}")
