"""BERT's masking, its data and its decoding."""

import numpy as np
import pytest

import mtf_lib
from mtf_lib import parts
from mtf_lib.core.random import RandomStream
from mtf_lib.data.features import UNSCORED
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import ByteVocabulary, add_sentinels
from tests.commands import losses, mtf, train
from tests.exchange.runs import decoded

STACK = parts.Stack(parts.Block([("attention", parts.SelfAttention(2, 4))]), 1)
MODEL = parts.MaskedLanguageModel(vocab_size=259, max_length=8, d_model=8, encoder=STACK)


def test_every_token_of_a_document_is_in_one_bracketed_piece():
    texts = ["a", "bc", "defghi", "jklmnopqrstuvwx", "y"]
    vocabulary = add_sentinels(ByteVocabulary(), 1, 259)
    rows = Data(sequence_length=8).given_rows({"text": texts}, vocabulary, MODEL.example_format)
    pieces = []
    for row in range(len(rows)):
        examples = list(rows.examples(row))
        assert sum(len(example["inputs"]) for example in examples) <= 8
        for example in examples:
            start, *ids, end = example["inputs"]
            assert (start, end, example["targets"].tolist()) == (0, 1, [UNSCORED, *ids, UNSCORED])
            pieces.append(vocabulary.decode(ids))
    assert sorted(filter(None, pieces)) == ["a", "bc", "defghi", "jklmno", "pqrstu", "vwx", "y"]
    with pytest.raises(mtf_lib.UserError, match="ordinary token"):
        model = parts.MaskedLanguageModel(vocab_size=258, max_length=8, d_model=8, encoder=STACK)
        Data().given_rows({"text": texts}, ByteVocabulary(), model.example_format)


def test_tokens_are_hidden_at_berts_rates_and_brackets_never():
    targets = np.full((200, 200), 5, np.int32)
    targets[:, [0, -1]] = UNSCORED

    def hide(**batch):
        seed = mtf_lib.mtf.constant(batch["inputs"].mesh, 3, dtype=batch["inputs"].dtype)
        return dict(MODEL._hide_tokens(batch, RandomStream(seed)))

    arrays = {"inputs": np.full_like(targets, 5), "targets": targets, "segment": targets * 0 + 1}
    found = mtf_lib.run(hide, {name: ("batch length", x) for name, x in arrays.items()}, "batch:2")
    is_chosen = found["targets"] != UNSCORED
    assert not is_chosen[:, [0, -1]].any()
    assert np.all(found["inputs"][~is_chosen] == 5)
    shown = found["inputs"][is_chosen]
    shares = is_chosen[:, 1:-1].mean(), np.mean(shown == 258), np.mean(shown == 5)
    assert shares == pytest.approx((0.15, 0.8, 0.1), abs=0.015)


@pytest.mark.slow
def test_it_learns_to_fill_masks_alike_in_chunks_and_split(tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "abcdefgh"}\n' * 64)
    bert = "--gin_file=models/bert.gin", "--gin_param=dropout_rate=0.0", "--gin_param=batch_size=16"
    adam = "Update.optimizer=@AdamW()", "Schedule.factors='constant'", "learning_rate=0.01"
    settings = *bert, *(f"--gin_param={binding}" for binding in adam)
    run = train(
        tmp_path / "one", tmp_path / "text.jsonl", *settings, "--steps=200", "--mesh=batch:1"
    )
    assert decoded(run, ["ab<extra_id_0>defg<extra_id_0>"], "--mesh=batch:2,model:2") == [
        "abcdefgh"
    ]
    chunks = "--gin_param=MaskedLanguageModel.loss_chunks=2", "--gin_param=Update.microbatches=2"
    split = train(
        tmp_path / "split", tmp_path / "text.jsonl", *settings, *chunks, "--mesh=batch:2,model:2"
    )
    assert losses(split) == pytest.approx(losses(run)[:10], abs=1e-4)
    (metrics,) = mtf("eval", f"--model_dir={run}", f"--data={tmp_path}/text.jsonl").records
    assert 0 < metrics["tokens"] < 64 * 8 / 2  # Only the hidden ones count.
