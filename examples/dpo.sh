#!/usr/bin/env bash
# Teaches SmolLM2-135M-Instruct by DPO and LoRA to prefer animals to things.
# It prints the held-out metrics before and after.
#   examples/dpo.sh [FOLDER]
set -euo pipefail
work=${1:-runs/pets}
python3 "$(dirname "${BASH_SOURCE[0]}")/make_chats.py" pets "$work"

[[ -d $work/base/checkpoints ]] \
  || mtf import --from HuggingFaceTB/SmolLM2-135M-Instruct --model_dir "$work/base"
# Looping over the layers only shortens the compiling.
shape=(--mesh batch:1 --gin_param batch_size=2 --gin_param sequence_length=96)
for steps in 0 30; do
  mtf train --model_dir "$work/tuned" --init_from "$work/base" --data "$work/train.jsonl" \
    --objective dpo --lora 8 --steps $steps --holdout 0 "${shape[@]}"
  mtf eval --model_dir "$work/tuned" --data "$work/test.jsonl" --mesh batch:1
done
