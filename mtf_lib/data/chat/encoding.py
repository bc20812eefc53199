"""The ids of a text that a chat template has written, and which of them lie in some spans of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_lib.data.token_ids import shared_length
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary

# The index of a text's first character, and the one after its last.
Span = tuple[int, int]


class MarkedIds(NamedTuple):
    """Token ids, and for each whether it counts in the loss."""

    ids: np.ndarray
    counted: np.ndarray


def _by_offsets(text: str, spans: Sequence[Span], vocabulary: TokenizerVocabulary) -> MarkedIds:
    """Marks each token that overlaps a span, by the places that the tokenizer gives for it."""
    ids, starts, stops = vocabulary.encode_with_offsets(text)
    counted = np.zeros(len(ids), bool)
    for start, stop in spans:
        counted[np.searchsorted(stops, start, "right") : np.searchsorted(starts, stop)] = True
    return MarkedIds(ids, counted)


def _piece_by_piece(text: str, spans: Sequence[Span], vocabulary: Vocabulary) -> MarkedIds:
    """For bytes and SentencePiece, which give no places, and do not read '</s>' as the end."""
    special = {name: token for token, name in vocabulary.chat_names.items()}
    is_in_span = np.zeros(len(text), bool)
    for start, stop in spans:
        is_in_span[start:stop] = True
    all_ids = [np.zeros(0, np.int32)]
    all_counted = [np.zeros(0, bool)]
    place = 0
    for piece in filter(None, re.split(f"({'|'.join(map(re.escape, special))})", text)):
        ids = np.array([special[piece]] if piece in special else vocabulary.encode(piece), np.int32)
        counted = np.zeros(len(ids), bool)
        inside = is_in_span[place : place + len(piece)]
        for change in np.flatnonzero(np.diff(inside, prepend=False)).tolist():
            (before,) = vocabulary.encode_all([piece[:change]])
            counted[shared_length(before, ids) :] = inside[change]
        all_ids.append(ids)
        all_counted.append(counted)
        place += len(piece)
    return MarkedIds(np.concatenate(all_ids), np.concatenate(all_counted))


def marked_ids(text: str, spans: Sequence[Span], vocabulary: Vocabulary) -> MarkedIds:
    """The ids of `text`, with those in `spans` marked. No start or end token is added."""
    if isinstance(vocabulary, TokenizerVocabulary):
        return _by_offsets(text, spans, vocabulary)
    return _piece_by_piece(text, spans, vocabulary)
