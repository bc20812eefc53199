import pytest
from tokenizers import Tokenizer

from mtf_lib.data.readers.sources import built_in_source
from mtf_lib.data.vocabulary.kinds import (
    ByteVocabulary,
    IdVocabulary,
    SentencePieceVocabulary,
    add_sentinels,
)
from mtf_lib.data.vocabulary.training import train_vocabulary
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from tests.exchange.tokenizer_folders import sentencepiece_model, their_tokenizer


@pytest.mark.parametrize("size", [None, 600], ids=["bytes", "trained"])
def test_the_exported_tokenizer_reads_and_writes_as_ours_does(size):
    source = built_in_source()
    ours = add_sentinels(train_vocabulary(source, size) if size else ByteVocabulary(), 3)
    theirs = Tokenizer.from_str(tokenizer_files(ours, is_seq2seq=True)["tokenizer.json"])
    ((whole,),) = source.documents()
    for text in [*whole.split("\n\n"), " 日本\t<extra_id_0> and<extra_id_2>"]:
        ids = ours.encode(text)
        assert theirs.encode(text).ids == [*ids, ours.eos_id]
        assert theirs.decode(ids, skip_special_tokens=False) == text


@pytest.mark.parametrize("is_seq2seq", [True, False])
@pytest.mark.parametrize("size", [None, 600], ids=["bytes", "trained"])
def test_transformers_reads_the_names_of_special_tokens_as_we_do(tmp_path, size, is_seq2seq):
    ours = add_sentinels(train_vocabulary(built_in_source(), size) if size else ByteVocabulary(), 3)
    for name, content in tokenizer_files(ours, is_seq2seq).items():
        (tmp_path / name).write_text(content)
    theirs = their_tokenizer(tmp_path)
    for text in "<s>struck</s> out", "<pad> <unk>\n<0x41>", " a<extra_id_1>  b<extra_id_3>":
        ids = ours.encode(text)
        framed = [*ids, ours.eos_id] if is_seq2seq else [ours.start_id, *ids]
        assert theirs(text).input_ids == framed
        assert theirs.decode(ids) == text


def test_a_vocabulary_that_transformers_would_misread_is_not_passed_off_as_t5s():
    usual, unprefixed = (
        SentencePieceVocabulary(sentencepiece_model("unigram", add_dummy_prefix=x))
        for x in (True, False)
    )
    assert "spiece.model" in tokenizer_files(usual, is_seq2seq=True)
    assert list(tokenizer_files(unprefixed, is_seq2seq=True)) == ["pieces.model"]
    assert tokenizer_files(IdVocabulary(10), is_seq2seq=True) == {}
