"""Tunes an imported model with a `Trainer`, a step for each turn."""

import tempfile

import as_the_command  # noqa: F401
import post_training_jobs as jobs
from workload import request, serve_steps

import mtf_lib
from mtf_lib import parts
from mtf_lib.config.configuration import Configuration


def main(objective: str, base: str, folder: str) -> None:
    config = Configuration(base=base)
    objectives = {
        "sft": parts.SFT(),
        "dpo": parts.DPO(),
        "grpo": parts.GRPO(rewards=jobs.reward, max_new_tokens=jobs.NEW_TOKENS),
    }
    schedule = parts.Schedule("constant", jobs.LEARNING_RATE)
    trainer = mtf_lib.Trainer(
        config.model(config.vocabulary()),
        tempfile.mkdtemp(dir=folder),
        "batch:1",
        objective=objectives[objective],
        batch_size=jobs.BATCH_SIZES[objective],
        sequence_length=jobs.LENGTH,
        vocab=base,
        update=parts.Update(parts.AdamW(), schedule, clip_norm=1.0),
    )
    records = jobs.records(objective)
    data = {name: [record[name] for record in records] for name in records[0]}

    def train(after_step):
        callbacks = [lambda metrics, run: after_step(metrics["loss"])]
        trainer.train(data, 1000, callbacks=callbacks, init_from=base, log_every=1)

    serve_steps(0, train)


if __name__ == "__main__":
    main(**request())
