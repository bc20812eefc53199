import io

import pytest
import sentencepiece

from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import ByteVocabulary, SentencePieceVocabulary, add_sentinels
from mtf_lib.data.vocabulary.naming import named_vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary, saved_vocabulary
from mtf_lib.data.vocabulary.training import train_vocabulary
from mtf_lib.system.errors import UserError

TEXT = "  The naïve\tfunction returns\r\n\n日本語 🙂 "


def test_text_comes_back_unchanged_and_a_vocabulary_can_be_saved(tmp_path):
    trained = train_vocabulary(open_source([]), 600)
    assert trained.size == 600
    assert trained.fingerprint == train_vocabulary(open_source([]), 600).fingerprint
    assert len(trained.encode("the function returns")) < 8
    for vocabulary in ByteVocabulary(), trained:
        save_vocabulary(vocabulary, str(tmp_path))
        again = saved_vocabulary(str(tmp_path))
        assert again.fingerprint == vocabulary.fingerprint
        assert again.decode(vocabulary.encode(TEXT)) == TEXT


def test_a_users_model_keeps_its_own_special_ids(text_file):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=text_file, model_writer=model, vocab_size=30, minloglevel=2
    )
    vocabulary = SentencePieceVocabulary(model.getvalue())
    assert (vocabulary.unknown_id, vocabulary.start_id, vocabulary.eos_id) == (0, 1, 2)
    assert vocabulary.continuation(vocabulary.encode("1 and"), vocabulary.encode("one")) == " one"


def test_bad_vocabularies_are_named(text_file):
    with pytest.raises(UserError, match=r"counting\.txt is not a SentencePiece model"):
        named_vocabulary(str(text_file))
    with pytest.raises(UserError, match=r"vocabulary of 50000 pieces.*<= \d+"):
        train_vocabulary(open_source([str(text_file)]), 50_000)


def test_an_id_beyond_the_sentinels_stands_for_no_text():
    vocabulary = add_sentinels(ByteVocabulary(), extra_ids=2, size=320)
    assert vocabulary.decode([99, 259, 301, 258]) == "a<extra_id_0><extra_id_1>"


def test_a_long_line_is_not_cut_within_a_word(tmp_path):
    (tmp_path / "a.txt").write_text("banana fig kiwi lime papaya " * 10_000)
    data = Data(train=str(tmp_path / "a.txt"), vocab="tokens:8")
    vocabulary = data.vocabulary()
    assert vocabulary.model.split()[3:] == b"banana fig kiwi lime papaya".split()
    rows, _ = data.training_rows(vocabulary, ContinuationExamples())
    assert not any(vocabulary.unknown_id in x["targets"] for x in rows.in_order())
