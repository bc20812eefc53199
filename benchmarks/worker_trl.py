"""Tunes a model with TRL, a step for each turn."""

import os

import post_training_jobs as jobs
from workload import request, serve_steps


def main(objective: str, folder: str) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # It is read when these are imported.
    import transformers
    import trl
    from datasets import Dataset

    # Its defaults of bfloat16 and recomputing would slow it on a CPU.
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"learning_rate": jobs.LEARNING_RATE, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": jobs.BATCH_SIZES[objective], "max_steps": 1000}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    settings |= {"model_init_kwargs": {"dtype": "float32"}}
    data = Dataset.from_list(jobs.records(objective))

    def train(after_step):
        if objective == "sft":
            config = trl.SFTConfig(folder, assistant_only_loss=True, **settings)
            trainer = trl.SFTTrainer(jobs.MODEL, config, train_dataset=data)
        elif objective == "dpo":
            config = trl.DPOConfig(folder, **settings)
            trainer = trl.DPOTrainer(jobs.MODEL, args=config, train_dataset=data)
        else:
            config = trl.GRPOConfig(folder, max_completion_length=jobs.NEW_TOKENS, **settings)
            trainer = trl.GRPOTrainer(jobs.MODEL, jobs.reward, config, data)

        class Turns(transformers.TrainerCallback):
            def on_log(self, *_, logs, **others):
                after_step(logs["loss"])

        trainer.add_callback(Turns())
        trainer.train()

    serve_steps(0, train)


if __name__ == "__main__":
    main(**request())
