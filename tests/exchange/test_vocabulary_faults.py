"""Vocabularies as format version 1 stored them keep their ids, and their faults are told."""

import hashlib
import json

import pytest

from mtf_lib.data.vocabulary.faults import known_faults
from mtf_lib.data.vocabulary.kinds import ByteVocabulary, add_sentinels
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from tests.commands import ROOT
from tests.exchange.tokenizer_folders import VOCAB_SIZE, model_folder

STORED = ROOT / "tests/promises/stored/v1"


def as_version_1(folder, start_id, adds_start):
    """It took tokenizer.json as it stood, and only kept the other files."""
    names = "tokenizer_config.json", "special_tokens_map.json"
    companions = {x: (folder / x).read_text() for x in names if (folder / x).exists()}
    model = (folder / "tokenizer.json").read_bytes()
    return TokenizerVocabulary(model, VOCAB_SIZE, start_id, [0], adds_start, False, companions)


@pytest.mark.parametrize(
    ("kind", "saving", "start_id", "adds_start", "message"),
    [
        ("byte_level", "padded", 0, True, "start token <|endoftext|>"),
        ("metaspace", "padded", 1, False, "lack the start token <s>"),
        ("byte_level", "added_tokens_decoder", 0, False, "added tokens <user>, <bot>"),
        ("metaspace", "special_tokens_map", 1, True, "added tokens <user>, <bot>"),
        ("byte_level", "extra_special_tokens", 0, False, "added tokens <user>"),
        ("byte_level", "add_prefix_space", 0, False, "add_prefix_space"),
        ("byte_level", "split_special_tokens", 0, False, "split_special_tokens"),
    ],
)
def test_a_fault_is_named(tmp_path, kind, saving, start_id, adds_start, message):
    vocabulary = as_version_1(model_folder(tmp_path, kind, saving), start_id, adds_start)
    (fault,) = known_faults(vocabulary)
    assert message in fault
    assert "import it again" in fault


def test_bytes_in_the_place_of_byt5s_are_named():
    (fault,) = known_faults(add_sentinels(ByteVocabulary(), 100, 384))
    assert "ByT5" in fault


def test_a_sound_vocabulary_has_no_faults(tmp_path):
    sound = [saved_vocabulary(str(STORED / run)) for run in ("imported", "t5", "experts")]
    sound.append(add_sentinels(ByteVocabulary(), 126))
    for kind, start_id in ("byte_level", 0), ("metaspace", 1), ("unigram", 0):
        folder = model_folder(tmp_path / kind, kind, "tokenizer_json")
        sound.append(as_version_1(folder, start_id, adds_start=kind == "metaspace"))
    assert [fault for vocabulary in sound for fault in known_faults(vocabulary)] == []


def test_a_stored_tokenizer_keeps_its_fingerprint_record_and_ids():
    run = STORED / "imported"
    vocabulary = saved_vocabulary(str(run))
    digest = hashlib.sha256((run / "vocab.model").read_bytes()).hexdigest()[:16]
    assert vocabulary.fingerprint == f"tokenizer (258 ids, {digest})"
    record = json.loads(json.dumps(vocabulary.record))
    assert record | {"format_version": 1} == json.loads((run / "vocab.json").read_text())
    assert vocabulary.encode("a</s>") == [ord("a") + 2, 1]
