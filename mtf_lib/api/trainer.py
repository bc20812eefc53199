"""Training, evaluating and using a model from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_lib.api.runtime import OnDevices
from mtf_lib.checkpoint.reading import candidates
from mtf_lib.checkpoint.writing import Retention
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.core.variable import Variable
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.in_memory import as_text, rows_in_memory
from mtf_lib.data.reading import RULES
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data, named_vocabulary
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary, extended
from mtf_lib.data.vocabulary.saved import has_saved_vocabulary, saved_vocabulary
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.evaluation.evaluator import evaluator_for
from mtf_lib.jobs.metrics_log import read_metrics
from mtf_lib.jobs.restoring import restore_first, view_for
from mtf_lib.jobs.sampling.arrays import LONE_PREDICTION, ArrayPredictor
from mtf_lib.jobs.sampling.images import MAX_IMAGES, ImageSampler, class_numbers
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.training.loop import Training
from mtf_lib.jobs.training.setup import TrainingJob
from mtf_lib.jobs.training.step import Update
from mtf_lib.models.any_model import AnyModel, text_model
from mtf_lib.models.array_model import Model
from mtf_lib.models.form import Form
from mtf_lib.models.image_transformer import ImageTransformer
from mtf_lib.system import files
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import check_count, check_part
from mtf_lib.system.errors import UserError

Path = str | os.PathLike[str]


def _readable_again(data: Any) -> Any:
    """With lists in the place of generators, since a resumed run may read its data twice."""
    if not isinstance(data, Mapping):
        return data
    return {name: list(x) if isinstance(x, Iterator) else x for name, x in data.items()}


class Trainer(OnDevices):
    """A model, its run's folder, and the devices. The arguments are the command line's settings.

    Data is a dict of arrays or lists, a `tf.data.Dataset` of such dicts, or what `--data` takes.

    Args:
        vocab: 'bytes', a SentencePiece model, or 'ids' for data that is token ids already. The
            default is the run's own, or else bytes.
        sequence_length: The default is the model's `max_length`.
        fields: With `encoding`, `sheet` and `quotes`, how to read files.
    """

    def __init__(
        self,
        model: AnyModel,
        model_dir: Path,
        mesh: str | None = None,
        layout: str = DEFAULT_LAYOUT,
        *,
        batch_size: int = 16,
        sequence_length: int | None = None,
        target_length: int | None = None,
        vocab: Path | None = None,
        corruption: SpanCorruption | None = None,
        augmentation: Augmentation | None = None,
        fields: str | Sequence[str] = (),
        encoding: str | None = None,
        sheet: str | None = None,
        quotes: str | None = None,
        update: Update = Update(),
        retention: Retention = Retention(),
        seed: int = 0,
        runner: str | None = None,
    ) -> None:
        check_part("model", model, "loss")
        check_part("update", update, "optimizer")
        self._model, self._folder = model, files.absolute(os.fspath(model_dir))
        self._update, self._retention = update, retention
        self._data = Data(
            batch_size=batch_size,
            sequence_length=sequence_length or getattr(model, "max_length", 1),
            target_length=target_length,
            corruption=corruption,
            augmentation=augmentation,
            fields=fields.split(",") if fields and isinstance(fields, str) else fields,
            encoding=encoding,
            sheet=sheet,
            quotes=quotes,
        )
        # What evaluation, prediction and decoding take at once.
        self._microbatch = self._data.in_microbatches(update.microbatches)
        self._vocabulary = self._choose_vocabulary(vocab)
        self._restored: set[tuple[int, str]] = set()
        self._jobs: dict[object, Any] = {}
        super().__init__(mesh, layout, seed, runner)

    def close(self) -> None:
        self._jobs.clear()
        self._restored.clear()
        super().close()
        release_garbage()

    def _choose_vocabulary(self, vocab: Path | None) -> Vocabulary:
        size = getattr(self._model, "vocab_size", 0)
        if vocab is None and has_saved_vocabulary(self._folder):
            return saved_vocabulary(self._folder)
        name = os.fspath(vocab or "bytes")
        plain = IdVocabulary(size) if name == IdVocabulary.kind else named_vocabulary(name)
        if 0 < size < plain.size:
            raise UserError(
                f"The model's vocab_size is {size}, but the vocabulary '{name}' has {plain.size} "
                "ids. For data that is token ids, give vocab='ids'."
            )
        spare = max(size - plain.size, 0)
        return extended(plain, spare if self._data.corruption else 0, size)

    def _rows(
        self, data: Any, training: bool = False, form: Form | None = None, rules: int = RULES
    ) -> Rows:
        form, settings = form or self._model.form, self._data
        listed = [data] if isinstance(data, str | os.PathLike) else data
        if not (isinstance(listed, list) and all(isinstance(x, str | os.PathLike) for x in listed)):
            return rows_in_memory(
                data, settings, settings.arrangement(self._vocabulary, form, rules), training
            )
        if not listed:
            raise UserError("The list of data files is empty.")
        paths = list(map(os.fspath, listed))
        if training:
            return replace(settings, train=paths).training_rows(self._vocabulary, form, rules)[0]
        return replace(settings, evaluation=paths).evaluation_rows(self._vocabulary, form, rules)

    def _restore(self, variables: Mapping[str, Variable]) -> None:
        choices = candidates(self._folder)
        wanted = {(choices[0].step, name) for name in variables}
        if not wanted <= self._restored:
            restore_first(self._runner, choices, variables, self._vocabulary, view_for(self._model))
            self._restored = wanted | {x for x in self._restored if x[0] == choices[0].step}

    def train(
        self, data: Any, steps: int, eval_data: Any = None, **training: Any
    ) -> list[dict[str, Any]]:
        """Trains up to a total of `steps`, from the last checkpoint if there is one, and saves.

        `training` are the settings of `Training`, such as `eval_every`. Returns the run's metrics.
        """
        plan, self._restored = Training(steps, **training), set()
        data, eval_data = map(_readable_again, (data, eval_data))

        def read(rules: int) -> tuple[Rows, Rows | None]:
            rows = self._rows(data, training=True, rules=rules)
            return rows, None if eval_data is None else self._rows(eval_data, rules=rules)

        settings = self._data, self._update, plan, self._retention, self._seed
        job = TrainingJob(self._model, self._vocabulary, *settings)
        job.train(self._runner, self._folder, given=read)
        return read_metrics(self._folder)

    def evaluate(self, data: Any) -> dict[str, Any]:
        """What `mtf eval --no_decode` prints."""
        rows = self._rows(data)
        if "evaluate" not in self._jobs:
            self._jobs["evaluate"] = evaluator_for(
                self._runner, self._model, self._vocabulary, self._microbatch, rows
            )
        evaluator = self._jobs["evaluate"]
        evaluator.rows = rows
        self._restore(evaluator.step.variables)
        return evaluator()

    def predict(self, data: Any) -> np.ndarray | dict[str, np.ndarray]:
        """What the `predict` of a `Model` gives, for every example."""
        if not isinstance(self._model, Model):
            raise UserError("`predict` is for a Model of arrays. For text, call `sample`.")
        if "predict" not in self._jobs:
            self._jobs["predict"] = ArrayPredictor(
                self._runner, self._model, self._microbatch.batch_size
            )
        predictor = self._jobs["predict"]
        rows = self._rows(data, form=replace(self._model.form, features=predictor.features))
        self._restore(predictor.step.variables)
        parts = list(predictor(rows))
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return found[LONE_PREDICTION] if predictor.is_lone else found

    def sample(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        truncate: str | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        beam_size: int = 1,
        length_penalty: float = LENGTH_PENALTY,
    ) -> Any:
        """The output for a prompt, or for each of several. Rows of ids give rows of ids."""
        model, vocabulary = text_model(self._model, "sample; call `predict`"), self._vocabulary
        strategy = choose_strategy(temperature, top_k, top_p, beam_size, length_penalty)
        generation = Generation(max_new_tokens, strategy, truncate)
        if generation not in self._jobs:
            size = self._microbatch.batch_size, self._microbatch.batch_tokens
            self._jobs[generation] = Sampler(self._runner, model, vocabulary, generation, *size)
        sampler, listed = (
            self._jobs[generation],
            [prompts] if isinstance(prompts, str) else [*prompts],
        )
        texts = [as_text(x, vocabulary, f"Prompt {n}") for n, x in enumerate(listed, 1)]
        self._restore(sampler.variables)
        outputs = [
            output if isinstance(prompt, str | bytes) else vocabulary.encode(output)
            for prompt, output in zip(
                listed, sampler(texts, self._seed if seed is None else seed), strict=True
            )
        ]
        return outputs[0] if isinstance(prompts, str) else outputs

    def sample_images(
        self,
        count: int,
        labels: Sequence[str | int] = (),
        *,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> np.ndarray:
        """[count, rows, columns, colors] from an `ImageTransformer`, of the `labels` in turn."""
        if not isinstance(self._model, ImageTransformer):
            raise UserError("`sample_images` is for an ImageTransformer.")
        check_count("count", count, most=MAX_IMAGES)
        classes = class_numbers(self._model, labels, count)
        strategy = choose_strategy(temperature, top_k, top_p)
        key = strategy, min(self._microbatch.batch_size, count)
        if key not in self._jobs:
            self._jobs[key] = ImageSampler(self._runner, self._model, *key)
        self._restore(self._jobs[key].step.variables)
        return np.stack(list(self._jobs[key](classes, self._seed if seed is None else seed)))

    def variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each in the last checkpoint, without the optimizer's."""
        checkpoint = candidates(self._folder)[0]
        state = set(checkpoint.roles.optimizer)
        return {x: checkpoint.read(x) for x in checkpoint.shapes if x not in state}
