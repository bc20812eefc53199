"""Training, evaluating and using a model from Python."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_lib.api.runtime import OnDevices
from mtf_lib.api.saved_settings import SavedSettings
from mtf_lib.checkpoint.reading import candidates
from mtf_lib.checkpoint.writing import Retention
from mtf_lib.config.frozen import load_objective
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.core.lora import LoRA
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.data.chat.sources import read_template
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.readers.sources import absolute_pattern
from mtf_lib.data.rows import Rows
from mtf_lib.data.settings import Data, as_paths
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary, add_sentinels
from mtf_lib.data.vocabulary.naming import named_vocabulary
from mtf_lib.data.vocabulary.saved import has_saved_vocabulary, saved_vocabulary
from mtf_lib.decoding.beam_search import LENGTH_PENALTY
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.chat_settings import with_chat_settings
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.metrics_log import read_metrics
from mtf_lib.jobs.restoring import agreed_candidates
from mtf_lib.jobs.sampling.drawn_batch import plain
from mtf_lib.jobs.sampling.images import MAX_IMAGES, class_numbers, image_examples
from mtf_lib.jobs.training.loop import Callback
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.setup import TrainingJob
from mtf_lib.jobs.training.step import Update
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.schedules import Schedule
from mtf_lib.system import files
from mtf_lib.system.allocator import release_garbage
from mtf_lib.system.checks import check_callable, check_count, check_part
from mtf_lib.system.errors import UserError

Path = str | os.PathLike[str]

_USUAL_UPDATE = Update()
# The same as in `parts/lora.gin`.
LORA_UPDATE = Update(AdamW(), Schedule("constant", 0.001), clip_norm=1.0)


def _default_update(model: BaseModel, objective: Objective | None) -> Update:
    """The optimizer and the rate of a run that names none: the objective's, LoRA's or the usual."""
    rate = objective.default_rate(model) if objective else None
    if rate:
        return replace(LORA_UPDATE, schedule=Schedule("constant", rate))
    return LORA_UPDATE if model.weight_settings.lora else _USUAL_UPDATE


def _readable_again(data: Any) -> Any:
    """The data with lists in the place of generators, since a resumed run may read it twice."""
    if not isinstance(data, Mapping):
        return data
    return {name: list(x) if isinstance(x, Iterator) else x for name, x in data.items()}


def _absolute_paths(data: Any) -> list[str]:
    """The whole paths of data that is files. Empty for any other data."""
    return list(map(absolute_pattern, as_paths(data) or []))


class Trainer(OnDevices):
    """A model, its run's folder, and the devices. The arguments are the command line's settings.

    Data is a dict of arrays or lists, a `tf.data.Dataset` of such dicts, or what `--data` takes.

    Args:
        objective: What to train and evaluate the model by. The default is the model's own loss.
        vocab: 'bytes', a SentencePiece model, or 'ids' for data that is token ids already. The
            default is the run's own, or that of a frozen model, or else bytes.
        sequence_length: The default is the model's `max_length`.
        fields: With `encoding`, `sheet` and `quotes`, how to read files.
    """

    def __init__(
        self,
        model: BaseModel,
        model_dir: Path,
        mesh: str | None = None,
        layout: str = DEFAULT_LAYOUT,
        *,
        objective: Objective | None = None,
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
        chat_template: Path | None = None,
        chat_loss: str = "assistant",
        update: Update = _USUAL_UPDATE,
        lora: LoRA | None = None,
        weights: str = FLOAT32,
        retention: Retention = Retention(),
        seed: int = 0,
        runner: str | None = None,
    ) -> None:
        """Checks the settings, chooses the vocabulary and starts the devices. It trains nothing.

        Args:
            vocab: 'bytes', a SentencePiece model, the folder of a run whose vocabulary to share,
                or 'ids' for data that is token ids already.
            chat_template: A file of Jinja, or 'plain', in the place of the vocabulary's own.
            chat_loss: What counts of a conversation: 'assistant', 'last' or 'all'.
            fields: The columns of data files to read. `encoding`, `sheet` (of an .xlsx) and
                `quotes` ('csv' or 'text') also say how to read files.
            update: The optimizer, with its learning rate schedule and gradient clipping. Under
                `lora`, or an objective with a rate of its own, the default is AdamW.
            lora: Train adapters, and leave the model's own weights as they are.
            weights: The format of the matrices that are not trained, such as 'int8'.
            retention: Which checkpoints to keep.
            runner: The backend: 'xla', 'estimator', or None for the default.
        """
        check_part("model", model, BaseModel)
        check_part("update", update, "optimizer")
        if objective is not None:
            check_part("objective", objective, Objective)
        settings = WeightSettings(weights, lora=lora).for_training(update.frozen)
        self._model = model.with_weight_settings(settings)
        if update is _USUAL_UPDATE:
            update = _default_update(self._model, objective)
        self._folder = files.absolute(os.fspath(model_dir))
        frozen_weights = None if weights == FLOAT32 else weights
        self._load_objective = functools.partial(
            load_objective, objective, self._folder, frozen_weights, lora=lora
        )
        self._objective = self._load_objective()
        has_frozen_models = bool(self._objective.frozen_runs)
        if not (settings.narrow_variables or has_frozen_models):
            raise UserError(
                f"weights='{weights}' is for those that are not trained, and this Trainer trains "
                "them all. Give lora, or Update.frozen. To only run a model, use a Predictor."
            )
        self._update = update
        self._retention = retention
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
            chat_template=read_template(os.fspath(chat_template)) if chat_template else None,
            chat_loss=chat_loss,
        )
        self._vocabulary = with_chat_settings(
            self._choose_vocabulary(vocab), self._data.chat_template, self._folder
        )
        self._saved_settings = SavedSettings(
            model,
            [update, retention],
            objective=objective,
            seed=seed,
            layout=layout,
            lora=lora,
            weights=weights,
            narrow_variables=settings.narrow_variables,
        )
        super().__init__(mesh, layout, seed, runner)

    @functools.cached_property
    def _run(self) -> LoadedRun:
        """The model on the devices, with the weights of the run's last checkpoint."""
        return LoadedRun(
            self._runner,
            self._model,
            self._vocabulary,
            self._data,
            microbatches=self._update.microbatches,
            seed=self._seed,
            objective=self._objective,
            find_checkpoints=functools.partial(agreed_candidates, self._runner, self._folder),
        )

    def close(self) -> None:
        """Frees the devices' memory and the compiled steps."""
        if "_run" in vars(self):
            if self._run.is_training:
                raise UserError("A Trainer cannot be closed while it trains. Return True to stop.")
            del self._run
        super().close()
        release_garbage()

    def _choose_vocabulary(self, vocab: Path | None) -> Vocabulary:
        """The vocabulary that `vocab` names, filled up to the model's size, or else the default."""
        size = getattr(self._model, "vocab_size", 0)
        if vocab is None and has_saved_vocabulary(self._folder):
            return saved_vocabulary(self._folder)
        if vocab not in (None, "bytes", "ids") and files.is_folder(
            files.absolute(os.fspath(vocab))
        ):
            return saved_vocabulary(files.absolute(os.fspath(vocab)))
        objective = self._objective.chosen
        if vocab is None and objective and objective.frozen_models:
            frozen = self._objective.frozen_runs[next(iter(objective.frozen_models))]()
            if size not in (0, frozen.vocabulary.size):
                raise UserError(
                    f"The model's vocab_size is {size}, but the {frozen.name}'s vocabulary has "
                    f"{frozen.vocabulary.size} ids."
                )
            return frozen.vocabulary
        name = os.fspath(vocab or "bytes")
        plain = IdVocabulary(size) if name == IdVocabulary.kind else named_vocabulary(name)
        if 0 < size < plain.size:
            raise UserError(
                f"The model's vocab_size is {size}, but the vocabulary '{name}' has {plain.size} "
                "ids. For data that is token ids, give vocab='ids'."
            )
        spare = max(size - plain.size, 0)
        return add_sentinels(plain, spare if self._data.corruption else 0, size)

    def _objective_starting_from(self, init_from: str | None) -> LoadedObjective:
        """The objective, whose reference is the run `init_from` if it needs one and has none."""
        objective = self._objective.chosen
        if init_from and objective and objective.uses_reference:
            return self._load_objective(init_from)
        return self._objective

    def train(
        self,
        data: Any,
        steps: int,
        eval_data: Any = None,
        *,
        callbacks: Sequence[Callback] = (),
        **training: Any,
    ) -> list[dict[str, Any]]:
        """Trains up to a total of `steps`, from the last checkpoint if there is one, and saves.

        Returns the run's metrics.

        Args:
            callbacks: Each is called as `callback(metrics, run)` for every line of metrics, with
                a `LoadedRun` that has the weights of that step. If one returns True, training ends.
            training: The settings of `Training`, such as `eval_every`.
        """
        if isinstance(training.get("init_from"), os.PathLike):
            training["init_from"] = os.fspath(training["init_from"])
        plan = Training(steps, **training)
        if not isinstance(callbacks, list | tuple):
            raise UserError(f"callbacks takes a list of functions, not {callbacks!r}.")
        for callback in callbacks:
            check_callable("Each of callbacks", callback, "metrics", "run")
        data = _readable_again(data)
        eval_data = _readable_again(eval_data)

        def read_rows(rules: int) -> tuple[Rows, Rows | None]:
            """The training and evaluation rows, by version `rules` of parsing and tokenizing."""
            how = self._vocabulary, self._objective.examples(self._model)
            rows = self._data.given_rows(data, *how, training=True, rules=rules)
            if data is None:  # A policy is evaluated in its environment.
                return self._data.training_rows(*how)
            if eval_data is None:
                return rows, None
            return rows, self._data.given_rows(eval_data, *how, rules=rules)

        job = TrainingJob(
            model=self._model,
            vocabulary=self._vocabulary,
            data=self._data,
            update=self._update,
            plan=plan,
            retention=self._retention,
            seed=self._seed,
            objective=self._objective_starting_from(plan.init_from),
            callbacks=callbacks,
        )
        paths = {"train": _absolute_paths(data), "evaluation": _absolute_paths(eval_data)}
        with_paths = replace(self._data, holdout=0, **paths)  # type: ignore[arg-type]
        with (
            self._run.while_training(),
            self._saved_settings.for_launch(self._folder, [with_paths, plan]) as config,
        ):
            job.train(self._runner, self._folder, config, read_rows)
        return read_metrics(self._folder)

    def evaluate(self, data: Any) -> dict[str, Any]:
        """The objective's metrics over some data, as `mtf eval --no_decode` prints them."""
        return self._run.evaluate(data)

    def predict(self, data: Any) -> np.ndarray | dict[str, np.ndarray]:
        """What the `predict` of a `Model` gives, for every example."""
        return self._run.predict(data)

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
        stop: str | Sequence[str] = (),
    ) -> Any:
        """Generates text for a prompt, or for each of several. A prompt of token ids gives ids.

        `truncate` is the end to cut from a prompt that is too long: 'start', 'end' or 'error'.
        """
        outputs = self._run.sample(
            prompts,
            max_new_tokens,
            seed=seed,
            truncate=truncate,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            beam_size=beam_size,
            length_penalty=length_penalty,
            stop=stop,
        )
        return plain(outputs) if isinstance(prompts, str) else list(map(plain, outputs))

    def sample_images(
        self,
        count: int,
        labels: Sequence[str | int] = (),
        *,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        sources: Any = None,
    ) -> np.ndarray:
        """Generates `count` images, as [count, rows, columns, colors].

        Their classes cycle through `labels`, names or numbers, or else through all the model's. A
        model that makes an image of another cycles through `sources`, an array of images.
        """
        check_count("count", count, most=MAX_IMAGES)
        examples = image_examples(self._model)
        sampler = self._run.image_sampler(choose_strategy(temperature, top_k, top_p), count)
        classes = class_numbers(examples.class_names, labels, count)
        if sources is not None:
            sources = itertools.cycle(examples.given_pictures(sources, "sources").pictures())
        return np.stack(list(sampler(classes, self._seed if seed is None else seed, sources)))

    def interpolate_images(self, images: Any, frames: int) -> np.ndarray:
        """`frames` images from each of an array of images to the next, by way of their latents."""
        examples = image_examples(self._model)
        rows = examples.only(examples.arrays[:1]).given_pictures(images, "images")
        interpolator = self._run.interpolator(len(rows) * frames)
        return np.stack(list(interpolator.between(rows.pictures(), len(rows), frames)))

    def variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable in the last checkpoint, without the optimizer's."""
        checkpoint = candidates(self._folder)[0]
        state = set(checkpoint.roles.optimizer)
        return {x: checkpoint.read(x) for x in checkpoint.shapes if x not in state}
