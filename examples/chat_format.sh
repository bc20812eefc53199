#!/usr/bin/env bash
# Teaches SmolLM2-135M-Instruct by LoRA to answer in JSON, and exports it.
# It prints the held-out metrics before and after.
#   examples/chat_format.sh [FOLDER]
set -euo pipefail
work=${1:-runs/trips}
python3 "$(dirname "${BASH_SOURCE[0]}")/make_chats.py" trips "$work"

[[ -d $work/base/checkpoints ]] \
  || mtf import --from HuggingFaceTB/SmolLM2-135M-Instruct --model_dir "$work/base"
# Looping over the layers only shortens the compiling.
shape=(--mesh batch:1 --gin_param batch_size=2 --gin_param sequence_length=144)
mtf eval --model_dir "$work/base" --data "$work/test.jsonl" "${shape[@]}"

mtf train --model_dir "$work/tuned" --init_from "$work/base" --data "$work/train.jsonl" \
  --objective sft --lora 8 --steps 30 --holdout 0 "${shape[@]}"
mtf eval --model_dir "$work/tuned" --data "$work/test.jsonl" --mesh batch:1

[[ -d $work/huggingface ]] || mtf export --model_dir "$work/tuned" --output "$work/huggingface"
