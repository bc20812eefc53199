"""The base of the models that answer a question about a picture."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples import questions
from mtf_lib.data.features import Feature
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.context import Output
from mtf_lib.layers.embedding import Embedding, vocab_dimension
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.image_model import ImageModel
from mtf_lib.objectives.answering import Answering
from mtf_lib.system.settings import Count, Rate

# The answers are filled up to a multiple of this, so that a mesh can split them.
_ANSWERS_UNIT = 8
_FILLER = -1e9


@dataclass(frozen=True, kw_only=True)
class QuestionModel(ImageModel):
    """Write `combine`. Its `classes` are the answers, and its objective is `Answering`.

    Attributes:
        max_length: The most tokens of a question.
        d_ff: The units of the ReLU layer before the answers.
        most_answers: A new run with no `classes` takes this many of its data's commonest.
    """

    takes_vocab_size = True

    vocab_size: Count
    max_length: Count = 64
    d_model: Count = 512
    d_ff: Count = 1024
    dropout_rate: Rate = 0.0
    most_answers: Count = 3000

    @property
    def example_format(self) -> Any:
        image, _ = super().example_format.arrays
        arrays = (
            image,
            Feature(questions.QUESTION, (("length", self.max_length),)),
            Feature(questions.QUESTION_LENGTH, ()),
            Feature(questions.ANSWERS, (("_annotators", questions.MAX_ANSWERS),)),
        )
        has_own = self.classes is not None
        return questions.QuestionExamples(arrays, self.class_names, has_own, self.most_answers)

    def default_objective(self) -> Objective:
        return Answering()

    @abstractmethod
    def combine(self, regions: mtf.Tensor, words: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """From [batch, regions, _features] and [batch, length, d_model] to [batch, features].

        `forward` is a pass over the question.
        """

    def answer(self, regions: mtf.Tensor, batch: Any, random: RandomStream | None) -> Output:
        """The logits, [batch, answers], and what the layers report."""
        ids = batch[questions.QUESTION]
        is_real = mtf.less(ops.indices(ids.mesh, ids.shape[1]), batch[questions.QUESTION_LENGTH])
        forward = Pass.over(mtf.transpose(mtf.to_int32(is_real), ids.shape), random)
        d_model = mtf.Dimension("d_model", self.d_model)
        words = Embedding("embedding", vocab_dimension(self.vocab_size), d_model).look_up(ids)
        x = self.combine(mtf.cast(regions, self.dtype), mtf.cast(words, self.dtype), forward)
        hidden = mtf.Dimension("_hidden", self.d_ff)
        x = forward.context.dropout(x, self.dropout_rate)
        x = mtf.relu(linear(x, "hidden", [x.shape[-1]], [hidden], use_bias=True))
        x = forward.context.dropout(mtf.to_float(x), self.dropout_rate)
        count = len(self.class_names)
        answers = mtf.Dimension("answers", -(-count // _ANSWERS_UNIT) * _ANSWERS_UNIT)
        with x.graph.declaring(is_head=True, gives_logits=True):
            logits = linear(x, "labels", [hidden], [answers], use_bias=True)
        logits = ops.select(mtf.less(ops.indices(x.mesh, answers), count), logits, _FILLER)
        return Output(logits, report=forward.report)
