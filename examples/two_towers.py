"""Two towers that learn to match pairs, by a contrastive objective (as in CLIP).

Each pair is two noisy views of one hidden vector. Both towers are split over `model`, and the
batch over `batch`: every left view is still compared with every right view of the whole batch.
"""

import sys
import tempfile

import numpy as np

import mtf_lib
from mtf_lib import Loss, Mean, mtf, parts

HIDDEN, EMBEDDING = mtf.Dimension("hidden", 64), mtf.Dimension("embedding", 16)


class TwoTowers(mtf_lib.Model):
    inputs = {"left": ("features:12", "float32"), "right": ("features:20", "float32")}  # noqa: RUF012

    def embed(self, batch, side):
        x = batch[side]
        x = mtf.relu(mtf_lib.linear(x, f"{side}/first", [x.shape[-1]], [HIDDEN], use_bias=True))
        x = mtf_lib.linear(x, f"{side}/second", [HIDDEN], [EMBEDDING])
        return x * mtf.rsqrt(mtf.reduce_sum(mtf.square(x), reduced_dim=EMBEDDING) + 1e-6)

    def predict(self, batch):
        return self.embed(batch, "left")


class Contrastive(mtf_lib.Objective):
    def __init__(self, temperature):
        self.temperature = temperature

    def losses(self, model, batch, random, frozen):
        left, right = model.embed(batch, "left"), model.embed(batch, "right")
        own = mtf.reduce_sum(left * right, reduced_dim=EMBEDDING) / self.temperature
        # Under a name that no layout splits, each device sees all the candidates.
        candidates = mtf.rename_dimension(right, "batch", "_candidates")
        is_padding = mtf.logical_not(mtf.rename_dimension(batch.mask, "batch", "_candidates"))
        logits = mtf.einsum([left, candidates], reduced_dims=[EMBEDDING]) / self.temperature
        logits -= mtf.to_float(is_padding) * 1e9
        nats = mtf.reduce_logsumexp(logits, candidates.shape[0]) - own
        is_best = mtf.greater(own + 1e-4, mtf.reduce_max(logits, reduced_dim=candidates.shape[0]))
        return Loss(Mean.of(nats, batch.mask), metrics={"recall": Mean.of(is_best, batch.mask)})


def pairs(count, seed):
    views, draws = np.random.default_rng(0).standard_normal((6, 32)), np.random.default_rng(seed)
    both = draws.standard_normal((count, 6)) @ views + 0.1 * draws.standard_normal((count, 32))
    return {"left": both[:, :12], "right": both[:, 12:]}


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()
    update = parts.Update(parts.AdamW(), parts.Schedule("constant", 0.01))
    settings = {"objective": Contrastive(0.1), "batch_size": 32, "update": update}
    layout = "batch:batch,hidden:model"
    with mtf_lib.Trainer(TwoTowers(), folder, "batch:2,model:2", layout, **settings) as trainer:
        trainer.train(pairs(2000, seed=1), steps=200)
        print(f"recall {trainer.evaluate(pairs(200, seed=2))['recall']:.3f}")
