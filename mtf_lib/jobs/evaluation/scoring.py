"""The log-probability of each target of a file of pairs."""

import itertools
from collections.abc import Iterator

from mtf_lib.data.arrangement import Arrangement
from mtf_lib.data.pair_rows import PairRows, pair_sizes
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.tokenizing import cached_corpus
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.passes import outputs_for
from mtf_lib.jobs.steps import power_of_two, scoring_step
from mtf_lib.models.form import Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError

_SHORTEST_ROW = 64


class Scorer:
    """Rows are as long as the longest pair needs, as far as the model reaches."""

    def __init__(
        self,
        runner: Runner,
        model: Transformer,
        vocabulary: Vocabulary,
        source: Source,
        batch_size: int,
        truncate: str,
    ) -> None:
        if model.form.kind is Kind.DENOISED:
            raise UserError("A Denoiser reads no pairs, so it cannot score them.")
        corpus = cached_corpus(source, vocabulary, model.form)
        if not corpus.pair_count:
            raise UserError(
                f"{source.name} holds no pairs. Give a .tsv or .csv file, or JSON Lines with "
                "'inputs' and 'targets'."
            )
        space = Arrangement(model.form, vocabulary, model.max_length).space(*pair_sizes(corpus))
        lengths = [
            min(power_of_two(max(int(sizes.max()), _SHORTEST_ROW)), model.max_length)
            for sizes in space.values()
        ]
        length, target_length = (
            model.max_length if model.depends_on_padding else lengths[0],
            lengths[-1],
        )
        arrangement = Arrangement(model.form, vocabulary, length, target_length, truncate)
        self._runner, self._rows = runner, PairRows(corpus, arrangement, source=source)
        height = runner.placement.round_up("batch", min(batch_size, power_of_two(len(self._rows))))
        self.step = scoring_step(model, runner.placement, height, length, target_length)
        runner.placement.check_names(self.step.graph.dimension_names)
        runner.hosts.check_alike({"pairs": self._rows.fingerprint})

    def __iter__(self) -> Iterator[dict[str, float]]:
        batches = itertools.chain.from_iterable(outputs_for(self._runner, self.step, self._rows))
        rows = (
            row
            for x in batches
            for row in zip(x["nats"].tolist(), x["tokens"].tolist(), strict=True)
        )
        for number, (nats, tokens) in enumerate(rows):
            for example in range(self._rows.pairs_in(number) if number < len(self._rows) else 0):
                yield {"log_prob": -nats[example], "tokens": tokens[example]}
