"""The Transformer with two stacks, of which T5 is one."""

from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.context import Context, EncoderOutput, Report
from mtf_lib.layers.stack import Stack, StackOutput
from mtf_lib.models.form import SOURCE_FEATURES, Form, Kind
from mtf_lib.models.transformer import WithDecoder
from mtf_lib.system.checks import check_part


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(WithDecoder):
    """Predicts each token of a target from those before it, and from the whole input.

    Attributes:
        share_embedding: Inputs use the targets' token embedding.
    """

    encoder: Stack
    share_embedding: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_part("EncoderDecoder.encoder", self.encoder, Stack)

    @property
    def form(self) -> Form:
        return Form(Kind.SEPARATE)

    @property
    def depends_on_padding(self) -> bool:
        return self.encoder.depends_on_padding

    def encode(
        self,
        ids: mtf.Tensor,
        segment: mtf.Tensor,
        position: mtf.Tensor,
        random: RandomStream | None = None,
    ) -> tuple[EncoderOutput, Report]:
        context = Context.of_rows(segment, position, random, causal=False)
        table = self._embedding("embedding" if self.share_embedding else "encoder/embedding")
        found = self._through("encoder", self.encoder, table.look_up(ids), context)
        return EncoderOutput(found.value, context.memory.segment), found.report

    def read(self, batch: Batch, random: RandomStream | None) -> StackOutput:
        ids, segment, position = (batch[name] for name in SOURCE_FEATURES)
        encoded, report = self.encode(ids, segment, position, random)
        context = Context.of_rows(batch["segment"], batch["position"], random, encoded=encoded)
        found = self.features(batch["inputs"], context)
        return replace(found, report=report | found.report)
