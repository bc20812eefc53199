import pytest
from tokenizers import Tokenizer

from mtf_lib.data.readers.sources import built_in_source
from mtf_lib.data.vocabulary.kinds import ByteVocabulary, extended
from mtf_lib.data.vocabulary.training import train_vocabulary
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from mtf_lib.models.form import Kind


@pytest.mark.parametrize("size", [None, 600], ids=["bytes", "trained"])
def test_the_exported_tokenizer_reads_and_writes_as_ours_does(size):
    source = built_in_source()
    ours = extended(train_vocabulary(source, size) if size else ByteVocabulary(), 3)
    theirs = Tokenizer.from_str(tokenizer_files(ours, Kind.SEPARATE)["tokenizer.json"])
    ((whole,),) = source.documents()
    for text in [*whole.split("\n\n"), " 日本\t<extra_id_0> and<extra_id_2>"]:
        ids = ours.encode(text)
        assert theirs.encode(text).ids == [*ids, ours.eos_id]
        assert theirs.decode(ids, skip_special_tokens=False) == text
