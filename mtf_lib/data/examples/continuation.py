"""The examples of a language model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.data import token_ids
from mtf_lib.data.examples.text import Prompt, Sizes, TextExamples
from mtf_lib.data.records import Pair
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.vocabulary.kinds import Vocabulary


@dataclass(frozen=True)
class ContinuationExamples(TextExamples):
    """Documents, and pairs whose target goes on from the input with nothing between them."""

    stored_name = "CONTINUED"
    description = "the target goes on from the input, as one text"
    continues_prompt = True

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """Tokenizes each input and target as one text, and splits the ids where the input's end.

        A token that spans the boundary goes to the target, and is counted as a merged seam. Under
        version 1 of the reading `rules`, the two texts are tokenized apart. So are whole words,
        and texts that a file holds as ids.
        """
        is_same_apart = not vocabulary.model  # As bytes and ids are.
        has_own_ids = any(isinstance(pair.targets, token_ids.DecodedText) for pair in pairs)
        if rules == 1 or is_same_apart or has_own_ids or vocabulary.plain.parts_texts:
            return super().tokenize_pairs(pairs, vocabulary, rules, threads)
        prompts = vocabulary.encode_all([pair.inputs for pair in pairs], threads)
        texts = vocabulary.encode_all([pair.inputs + pair.targets for pair in pairs], threads)
        inputs = []
        targets = []
        merged_seams = 0
        for prompt, text in zip(prompts, texts, strict=True):
            seam = token_ids.shared_length(prompt, text)
            if seam < len(prompt):
                merged_seams += 1
            inputs.append(self.unframed(text[:seam], vocabulary))
            targets.append(token_ids.without_end(text[seam:], vocabulary))
        return TokenizedPairs(inputs, targets, merged_seams)

    def unframed(self, ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
        """An input's ids without a start token of its own, if the vocabulary adds one."""
        return token_ids.without_start(ids, vocabulary) if vocabulary.adds_start else ids

    def framed(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """A prompt's ids as the model reads them, with a start token in front if one is needed.

        It is needed if the vocabulary adds one, or if the prompt is empty.
        """
        return [vocabulary.start_id, *ids] if vocabulary.adds_start or not ids else ids

    def _frame_sizes(self, inputs: Sizes, vocabulary: Vocabulary) -> Sizes | int:
        """How many start tokens, 0 or 1, go before each input. `inputs` are their token counts."""
        return 1 if vocabulary.adds_start else np.where(inputs == 0, 1, 0)

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The text that the ids `output` add to the prompt's."""
        return vocabulary.continuation(prompt.ids, output)
