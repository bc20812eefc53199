from dataclasses import replace

import numpy as np
import pytest

from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.sampling.images import ImageSampler
from mtf_lib.layers.attention.image import BlockAttention, TileAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.images.image_transformer import ImageTransformer
from mtf_lib.system.errors import UserError
from tests import formulas
from tests.commands import slow_except
from tests.meshes import check_splits, compute, held_variables, make_runner

ROWS, COLUMNS, COLORS = 8, 4, 3
ROW, COLUMN = np.divmod(np.arange(ROWS * COLUMNS * COLORS), COLUMNS * COLORS)
INDEX = np.arange(len(ROW))
IMAGES = np.random.default_rng(0).integers(0, 256, (2, ROWS, COLUMNS, COLORS))
TILES = "rows:2,columns:2,model:2", "rows:rows,columns:columns,heads:model,vocab:model"
BLOCKS = "length:4,model:2", "length:length,heads:model,d_ff:model"


def apart(x):
    """[queries, keys]."""
    return abs(x[:, None] - x)


# Each layer, the keys that are near each query, and a placement that cuts through the image.
KINDS = {
    "window": (LocalAttention(2, 4, radius=8), apart(INDEX) < 8, BLOCKS),
    "blocks": (BlockAttention(2, 4, size=12), apart(INDEX // 12) <= 1, BLOCKS),
    "tiles": (
        TileAttention(2, 4, size=(2, 3)),
        (apart(ROW // 2) <= 1) & (apart(COLUMN // 3) <= 1),
        TILES,
    ),
    "tiles, grouped": (
        TileAttention(4, 4, 2, size=(4, 2)),
        (apart(ROW // 4) <= 1) & (apart(COLUMN // 2) <= 1),
        TILES,
    ),
}


def model_with(attention, layers=1, dropout_rate=0.0):
    attention = replace(attention, dropout_rate=dropout_rate)
    block = Block(
        [("attention", attention), ("dense", FeedForward(8))],
        LayerNorm(),
        dropout_rate=dropout_rate,
    )
    return ImageTransformer(
        image_size=(ROWS, COLUMNS), d_model=8, decoder=Stack(block, layers), conditional=True
    )


def batch(images):
    return {
        "image": ("batch rows columns _colors", images),
        "label": ("batch", np.arange(len(images)) % 10),
    }


def logits(model, images, *placement):
    found = compute(
        lambda **x: model.logits_and_values(x, False)[0].value, batch(images), *placement
    )
    return found.pop("y").reshape(len(images), -1, 256), found


def formula(model, weights, near, image, label):
    w, (attention, dense) = formulas.under(weights, "decoder/"), model.decoder.sublayers
    x = np.pad(weights["embedding"][image.ravel()[:-1]], [(1, 0), (0, 0)])
    x = x + weights["labels"][label] + w["rows"][ROW] + w["columns"][COLUMN]
    own = formulas.under(w, "block_0/attention/")
    y = formulas.norm(x, formulas.under(own, "norm/"))
    x = x + formulas.attend(y, y, own, attention, np.tril(near))
    own = formulas.under(w, "block_0/dense/")
    x = x + formulas.feed_forward(formulas.norm(x, formulas.under(own, "norm/")), own, dense)
    x = formulas.norm(x, formulas.under(w, "final_norm/"))
    return x @ weights["output"] + weights["output_bias"]


@pytest.mark.parametrize("kind", slow_except(KINDS, "window", "blocks", "tiles"))
def test_a_split_image_gives_the_formula(kind):
    attention, near, placement = KINDS[kind]
    model = model_with(attention)
    found, weights = logits(model, IMAGES, *placement)
    for label, image in enumerate(IMAGES):
        expected = formula(model, weights, near, image, label)
        np.testing.assert_allclose(found[label], expected, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_layout_changes_no_value_or_gradient_with_dropout(kind):
    attention, _, placement = KINDS[kind]
    model = model_with(attention, dropout_rate=0.2)
    found = check_splits(
        lambda **x: {"y": (loss := model.loss(x, True))["loss"], **loss}, batch(IMAGES), placement
    )
    np.testing.assert_allclose(2 ** found["bits_per_dim"], np.exp(found["loss"]), rtol=1e-5)


@pytest.mark.parametrize("kind", slow_except(KINDS, "tiles"))
def test_no_value_sees_itself_or_a_later_one(kind):
    """Image n + 1 differs from the first in its value n alone."""
    attention, _, placement = KINDS[kind]
    images = np.tile(IMAGES[0].ravel(), (len(INDEX) + 1, 1))
    images[INDEX + 1, INDEX] ^= 128
    model = replace(model_with(attention, layers=2), conditional=False)
    (first, *others), _ = logits(model, images.reshape(-1, *IMAGES.shape[1:]), *placement)
    changed = np.abs(others - first).max(-1) > 0
    assert not np.tril(changed).any()
    assert np.diagonal(changed, 1).all()


@pytest.mark.parametrize("kind", slow_except(KINDS, "tiles"))
def test_sampling_with_a_cache_follows_the_formula(kind):
    attention, near, placement = KINDS[kind]
    model, runner = model_with(attention), make_runner(*placement)
    sampler = ImageSampler(runner, model, Sampling(0), 2)
    runner.initialize(list(sampler.step.variables.values()), seed=1)
    for label, image in zip([3, 7], sampler([3, 7], 0), strict=True):
        expected = formula(model, held_variables(runner), near, image, label)
        assert image.ravel().tolist() == expected.argmax(-1).tolist()


def test_tiles_must_divide_the_image():
    with pytest.raises(UserError, match=r"\[3, 3\], must divide the image's 8 rows and its 12"):
        logits(model_with(TileAttention(2, 4, size=(3, 3))), IMAGES)
