"""Speech: the features, CTC and the model, against `tf.signal`, enumeration, PyTorch and NumPy."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mtf_lib import parts
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.data.sound.recordings import in_pieces
from mtf_lib.data.sound.spectra import FilterBanks
from mtf_lib.layers.ctc import best_path, ctc_nats
from tests import formulas
from tests.families.checks import check_against
from tests.families.image_oracles import conv
from tests.families.oracles import relu
from tests.formulas import log_softmax, norm, under
from tests.media.tiny import tone
from tests.meshes import check_splits, compute, normal

# The last row has too few frames for a blank between its equal labels.
LABELS = np.int32([[0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]])
COUNTS, FRAMES = np.int32([3, 2, 0, 2]), np.int32([6, 5, 3, 2])
SCORES = normal(4, 6, 3)


def test_filter_banks_are_those_of_tf_signal():
    samples = np.float32(tone(0.3) + 0.05 * normal(4800))
    spectrum = tf.abs(tf.signal.stft(samples[1:] - 0.97 * samples[:-1], 400, 160, 512))
    bands = tf.signal.linear_to_mel_weight_matrix(80, 257, 16_000, 20, 8000)
    logs = np.log(np.maximum(spectrum @ bands, 1e-3))
    slope = [2, 1, 0, -1, -2]
    taps = [[1], slope, np.convolve(slope, slope)]
    x = np.transpose([[np.correlate(band, k, "same") for band in logs.T] for k in taps])
    np.testing.assert_allclose(FilterBanks(30, 80)(samples), (x - x.mean(0)) / x.std(0), atol=2e-3)


def test_a_long_recording_is_cut_in_its_pauses_and_loses_nothing():
    samples = np.tile(np.concatenate([tone(1.7), np.zeros(3200)]), 5)
    pieces = list(in_pieces(samples, 32_000))
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert len(pieces) == 5 and not any(x[-100:].any() for x in pieces)


def with_ctc(fn, **more):
    """`fn` of the log-probabilities of `SCORES`, whose last entry is the blank's."""

    def of_scores(blank, tokens, segment, **others):
        total = mtf.log(mtf.exp(blank) + mtf.reduce_sum(mtf.exp(tokens), output_shape=blank.shape))
        return fn(blank - total, tokens - total, segment, **others)

    return of_scores, {
        "blank": ("batch,length", SCORES[..., 2]),
        "tokens": ("batch,length,vocab", SCORES[..., :2]),
        "segment": ("batch,length", np.int32(np.arange(6) < FRAMES[:, None])),
        **more,
    }


@pytest.fixture(scope="module")
def ctc():
    fn, inputs = with_ctc(
        lambda *x, labels, count: mtf.reduce_sum(ctc_nats(*x, labels, count)[0]),
        labels=("batch,_labels", LABELS),
        count=("batch", COUNTS),
    )
    return check_splits(fn, inputs, ("batch:2,model:2", "length:batch,vocab:model"))


def collapsed(path):
    return [x for x, _ in itertools.groupby(path) if x != 2]


def test_ctc_sums_over_every_alignment(ctc):
    expected = 0
    for scores, labels, count, frames in zip(SCORES[:3], LABELS, COUNTS, FRAMES, strict=False):
        paths = itertools.product(range(3), repeat=frames)
        spelling = [x for x in paths if collapsed(x) == list(labels[:count])]
        expected -= np.logaddexp.reduce(log_softmax(scores)[range(frames), spelling].sum(1))
    assert ctc["y"] == pytest.approx(expected, rel=1e-5)
    assert not ctc["d/tokens"][3].any()


@pytest.mark.slow
def test_ctc_has_the_gradient_of_pytorchs(ctc):
    torch = pytest.importorskip("torch")
    with torch.enable_grad():
        scores = torch.tensor(SCORES, requires_grad=True)
        given = map(torch.tensor, (LABELS, FRAMES, COUNTS))
        loss = torch.nn.CTCLoss(2, "sum", zero_infinity=True)
        nats = loss(scores.log_softmax(-1).transpose(0, 1), *given)
        nats.backward()
    assert ctc["y"] == pytest.approx(nats.item(), rel=1e-5)
    # The test's own probe multiplies the gradient by one number.
    ours = np.concatenate([ctc["d/tokens"], ctc["d/blank"][..., None]], -1)
    theirs = scores.grad.numpy()
    np.testing.assert_allclose(ours / ours[0, 0, 0], theirs / theirs[0, 0, 0], atol=1e-4)


def test_the_best_path_drops_blanks_repeats_and_padding():
    found = compute(*with_ctc(best_path), "batch:2,model:2", "length:batch,vocab:model")["y"]
    expected = [collapsed(x[:n].argmax(1)) for x, n in zip(SCORES, FRAMES, strict=True)]
    assert [x[x >= 0].tolist() for x in found] == expected


@pytest.mark.slow
def test_the_speech_transformer_is_its_formula_whatever_the_padding():
    block = parts.Block([("attention", parts.SelfAttention(2, 4))])
    cross = replace(block, sublayers=[*block.sublayers, ("cross", parts.CrossAttention(2, 4))])
    stacks = {"encoder": parts.Stack(block, 1), "decoder": parts.Stack(cross, 1)}
    model = parts.SpeechTransformer(
        vocab_size=8, d_model=8, max_length=4, max_frames=16, bands=4, channels=4, **stacks
    )
    counts, ids = np.int32([16, 8]), np.int32([[0, 3, 4, 5], [0, 6, 7, 2]])
    sound = normal(2, 16, 4, 3) * (np.arange(16) < counts[:, None])[..., None, None]
    text = {
        "inputs": ids,
        "segment": np.ones_like(ids),
        "position": np.int32(np.indices((2, 4))[1]),
    }
    inputs = {name: ("batch,length", x) for name, x in text.items()}
    inputs |= {"sound": ("batch,length,_bands,_orders", sound), "frame_count": ("batch", counts)}

    def total(**batch):
        logits = model.target_logits(batch, None)[0].value
        return mtf.reduce_sum(
            mtf.sin(mtf.slice(mtf.rename_dimension(logits, "vocab", "_v"), 0, 8, "_v"))
        )

    def of_one(w, x, tokens):
        own, x = under(w, "encoder/"), np.float64(x[None])
        for name in "halving_0", "halving_1":
            x = relu(norm(conv(x, own, f"{name}/kernel", 2), under(own, f"{name}/")))
        across = under(own, "across_bands/")
        x = relu(norm(np.tensordot(x[0], across["kernel"]), across))
        angles = np.arange(len(x))[:, None] * 1e-4 ** (np.arange(4) / 3)
        x = x + np.hstack([np.sin(angles), np.cos(angles)])
        unplaced = SimpleNamespace(learned_positions=False, sinusoids=None, **stacks)
        heard = formulas.through(unplaced, w, "encoder", x, len(x))
        return np.sin(formulas.logits(model, w, tokens, None, heard)).sum()

    def formula(w):
        return sum(of_one(w, x[:n], row) for x, n, row in zip(sound, counts, ids, strict=True))

    check_against(formula, total, inputs, "length:batch,heads:model,channels:model")
