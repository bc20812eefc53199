"""Writing a model of text as a SavedModel."""

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Placement
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import checked_decoder, decodes_at_once, decoding_step
from mtf_lib.exchange import saved_steps
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.sampling.requests import Generation, room_for_output, token_rules
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

PADDING = -1


class _Served:
    """One decoding step of a fixed shape, behind a function that takes any number of rows."""

    def __init__(
        self,
        model: TokenModel,
        vocabulary: Vocabulary,
        generation: Generation,
        rows: int,
        length: int,
    ) -> None:
        """Builds the graph that decodes `rows` prompts of `length` ids, for a SavedModel.

        `generation` has the settings of decoding, which is greedy unless it names a strategy. The
        caller then fills `variables` from a checkpoint.
        """
        self._model = model
        self._examples = model.example_format
        self._generation = generation
        zero_is_no_token = vocabulary.start_id == 0 != vocabulary.eos_id
        self._pads_with_0 = zero_is_no_token and not self._examples.continues_prompt
        new_tokens = min(generation.new_tokens(self._examples, length), model.max_length)
        if not new_tokens:
            raise UserError("A SavedModel needs a --max_new_tokens above 0.")
        self.shape = GenerationShape(rows, length, new_tokens)
        strategy = generation.strategy or Sampling(0)
        self.step = decoding_step(model, Placement(), self.shape, strategy, token_rules(vocabulary))
        self._is_aligned = decodes_at_once(checked_decoder(model, strategy))
        self.variables: dict[str, tf.Variable] = {}

    def _budget(self, lengths: tf.Tensor) -> tf.Tensor:
        """How many tokens to generate for prompts of these `lengths`. 0 for an empty row."""
        possible = range(self.shape.prompt_length + 1)
        limits = [self._generation.new_tokens(self._examples, length) for length in possible]
        room = room_for_output(self._model, lengths)
        return tf.where(lengths > 0, tf.minimum(tf.gather(limits, lengths), room), 0)

    def _batch(self, ids: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Decodes one batch of prompts, padded on the right. Gives outputs and their lengths."""
        rows = self.shape.rows
        length = self.shape.prompt_length
        ids = tf.ensure_shape(ids, [rows, length])
        lengths = tf.ensure_shape(lengths, [rows])
        padding = length - lengths
        zeros = tf.zeros([rows], tf.int32)
        places = tf.range(length)
        inputs = {
            "prompts": tf.gather(
                tf.maximum(ids, 0), (places + lengths[:, None]) % length, batch_dims=1
            ),
            "padding": padding,
            "budget": self._budget(lengths),
            "example": zeros,
            "generated": zeros,
            "seed": tf.constant(0),
        }
        outputs = saved_steps.outputs_of(self.step, inputs, self.variables)
        if self._is_aligned:
            from_left = (places + padding[:, None]) % length
            return tf.gather(outputs["tokens"], from_left, batch_dims=1), lengths
        if isinstance(self._generation.strategy, BeamSearch):
            return outputs["tokens"][:, 0], outputs["count"][:, 0]
        return outputs["tokens"], outputs["count"]

    def decode(self, ids: tf.Tensor) -> dict[str, tf.Tensor]:
        """The SavedModel's function: from rows of prompt ids to output `ids` and `lengths`.

        A row may be padded on the right with -1, or with 0 if the model has no use for that id in a
        prompt. Any number of rows is decoded, in batches of the fixed size.
        """
        rows = self.shape.rows
        length = self.shape.prompt_length
        count, width = tf.unstack(tf.shape(ids))
        real = ids > (0 if self._pads_with_0 else PADDING)
        lengths = tf.reduce_max(tf.where(real, tf.range(width) + 1, 0), axis=1)
        checks = [
            tf.debugging.assert_positive(lengths, "A row of ids is empty."),
            tf.debugging.assert_less_equal(
                lengths,
                length,
                f"A row has more than {length} ids. Export again with a larger --input_length.",
            ),
        ]
        with tf.control_dependencies(checks):
            spare = -count % rows
            ids = tf.pad(ids[:, :length], [[0, spare], [0, tf.maximum(length - width, 0)]])
            batches = (
                tf.reshape(ids, [-1, rows, length]),
                tf.reshape(tf.pad(lengths, [[0, spare]]), [-1, rows]),
            )
        tokens, lengths = tf.map_fn(lambda x: self._batch(*x), batches, parallel_iterations=1)
        lengths = tf.reshape(lengths, [-1])[:count]
        tokens = tf.reshape(tokens, [-1, tokens.shape[-1]])[
            :count, : tf.maximum(tf.reduce_max(lengths), 0)
        ]
        return {
            "ids": tf.where(tf.sequence_mask(lengths, tf.shape(tokens)[1]), tokens, 0),
            "lengths": lengths,
        }


def export_saved_model(
    model: TokenModel,
    vocabulary: Vocabulary,
    checkpoint: Checkpoint,
    folder: str,
    generation: Generation,
    batch_size: int,
    input_length: int,
) -> None:
    """Writes a checkpoint as a SavedModel that decodes prompts of up to `input_length` ids.

    `generation` has the settings of decoding, and `batch_size` is how many prompts it decodes at
    once.
    """
    if not model.example_format.output_is_ids:
        raise UserError(
            "A SavedModel gives ids of tokens or classes, but here "
            f"{model.example_format.description}."
        )
    if input_length > model.max_length:
        raise UserError(
            f"--input_length is {input_length}, but the model reads at most {model.max_length}."
        )
    served = _Served(
        model,
        vocabulary,
        generation,
        batch_size,
        model.max_length if model.depends_on_padding else input_length,
    )
    served.variables = saved_steps.held_weights(checkpoint, served.step.variables, vocabulary)
    module = tf.Module()
    module.weights = served.variables
    signature = [tf.TensorSpec([None, None], tf.int32, "ids")]
    module.decode = tf.function(served.decode, signature, autograph=False)
    extras = f"{folder}/{saved_steps.EXTRAS}"
    files.make_folder(extras)
    save_vocabulary(vocabulary, extras)
    examples = model.example_format
    record = {
        "step": checkpoint.step,
        "labels": examples.class_names,
        "label_each": examples.traits().get("label_each", "token"),
    }
    saved_steps.save(module, module.decode, folder, record)
