import random

import pytest
from tokenizers import Tokenizer, decoders, models

from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.engine.rows import Row, Token
from mtf_lib.jobs.sampling.engine_sampler import hand_over
from mtf_lib.jobs.sampling.growing_text import GrowingText
from mtf_lib.jobs.sampling.requests import Generation, Request
from tests.meshes import tiny_model, tiny_t5

WORDS = ["<s>", "</s>", "a", "▁a", "▁", ".", "'", "s", "n", "t", "b"]
BYTES = [f"<0x{x:02X}>" for x in "\né".encode()]


def pieces(tidies_spaces):
    """As Llama's: bytes for what it lacks, and no space before the first word."""
    ids = {name: n for n, name in enumerate(WORDS + BYTES)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(WORDS[:2])
    return TokenizerVocabulary(tokenizer.to_str().encode(), 14, 0, [1], True, tidies_spaces, {})


VOCABULARIES = {
    "bytes": (ByteVocabulary(), ByteVocabulary().encode("ab é世")),
    "pieces": (pieces(False), range(2, 14)),
    "tidied": (pieces(True), range(2, 11)),
}


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.parametrize("model", [tiny_model(max_length=64), tiny_t5(max_length=64)])
def test_the_pieces_add_up_to_the_text_of_all_the_tokens(name, model):
    vocabulary, usable = VOCABULARIES[name]
    draw = random.Random(0)
    early = 0
    for _ in range(400):
        stop = draw.choice([(), ("ab",), ("a a", "é")])
        request = Request(0, "a", model, vocabulary, Generation(24, Sampling(), stop=stop))
        text, row, given = GrowingText(request), Row([0], 24), ""
        ids = draw.choices(usable, k=24)
        for token in ids:
            row.output.append(Token(token))
            if text.add(token):
                break
            given += text.take()
        hand_over(row, request)
        whole = request.candidates()[0].text
        assert given + text.rest() == whole, ids
        assert len(row.output) == (len(request.candidates()[0].ids) if stop else 24)
        early += len(given)
    assert early > 400 * 8
