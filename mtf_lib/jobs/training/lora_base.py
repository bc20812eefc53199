"""Giving a LoRA run its base, so that its checkpoints need hold only what is trained."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace

from mtf_lib.checkpoint.base import OWN_BASE, BaseRecord
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint, all_checkpoints
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention
from mtf_lib.core.variable import Variable, narrow_forms
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a new run has taken its weights from.

    Attributes:
        unchanged: The names of the weights that were loaded just as it has them, if perhaps
            rounded.
    """

    checkpoint: Checkpoint
    unchanged: Collection[str]

    def gives_imported(self, base: Mapping[str, Variable]) -> bool:
        """Whether a LoRA run's `base` variables are still the weights that were once imported."""
        checkpoint = self.checkpoint
        if not (base and checkpoint.progress.as_imported):
            return False
        intact = set(self.unchanged)
        if checkpoint.progress.base:  # An earlier LoRA run may have trained some weights whole.
            intact &= {*checkpoint.roles.in_base, *checkpoint.narrow}
        return all(x.weight_name in intact for x in base.values())

    def can_serve(self, base: Mapping[str, Variable]) -> bool:
        """Whether a run may only refer to it for its `base` variables, and keep no copy of them.

        It must be an import in the same format. That can be made again, whereas a trained run
        deletes its old checkpoints when it is trained further.
        """
        checkpoint = self.checkpoint
        if checkpoint.step or checkpoint.progress.base or not self.gives_imported(base):
            return False
        return all(checkpoint.narrow.get(x.weight_name) == x.narrow for x in base.values())

    def check_no_adapter_is_rounded_away(self, variables: Mapping[str, Variable]) -> None:
        """Refuses `variables` in which a narrow weight has had an adapter merged into it."""
        for name, form in narrow_forms(variables).items():
            if name in self.checkpoint.roles.adapters and name not in self.unchanged:
                raise UserError(
                    f"The adapter of '{name}' would be merged into it, and rounding that to "
                    f"{form.format} would lose most of what it has learned. Give --weights float32."
                )


def _write_copy(
    runner: Runner, model_dir: str, base: Mapping[str, Variable], vocabulary: str
) -> Checkpoint:
    """Saves the `base` variables from the devices, inside a run's folder. All hosts must call it.

    `vocabulary` is the fingerprint of the run's.
    """
    folder = f"{model_dir}/{OWN_BASE}"
    if files.exists(f"{folder}/{CONFIG_FILE}"):
        raise UserError(f"{folder} holds a run, where LoRA would store its base. Move that away.")
    # A launch that ended before its first checkpoint may have left one, which this then replaces.
    earlier = [checkpoint.step + 1 for checkpoint in all_checkpoints(folder)]
    step = runner.hosts.exchange("checkpoint", max(earlier, default=0))[0]
    log.info("Storing the base once, in %s", folder)
    writer = CheckpointWriter(folder, Retention(keep_last=1), runner.hosts, Roles.of(base.values()))
    with runner.hosts.deadline("saving"):
        writer.write(Progress(vocabulary, step, final=True), runner.snapshot(base))
    return Checkpoint(folder, step)


def with_base(
    progress: Progress,
    runner: Runner,
    model_dir: str,
    base: Mapping[str, Variable],
    origin: Origin | None,
) -> Progress:
    """A run's `progress`, with the record of where its `base` variables are stored.

    They are saved now unless they have been, or the `origin` of a new run can serve. A run without
    LoRA has no base, and is about to change its weights.
    """
    if not base:
        return replace(progress, as_imported=False)
    if progress.base:
        return progress
    if origin:
        progress = replace(progress, as_imported=origin.gives_imported(base))
    if origin and origin.can_serve(base):
        holder = origin.checkpoint
    else:
        holder = _write_copy(runner, model_dir, base, progress.vocabulary)
    record = BaseRecord.seen_from(model_dir, holder.model_dir, holder.step, holder.index_digest())
    return replace(progress, base=asdict(record))
