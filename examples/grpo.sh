#!/usr/bin/env bash
# A small model learns to name the largest of three digits, from rewards alone.
# It prints the held-out metrics before and after.
#   examples/grpo.sh [FOLDER]
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
work=${1:-runs/digits}
python3 "$here/make_chats.py" digits "$work"

# First it learns only that an answer is one digit: those in the data are random.
mtf train --model_dir "$work/guessing" --gin_file models/lm_char.gin --data "$work/train.jsonl" \
  --mesh batch:1 --steps 100 --holdout 0 \
  --gin_param d_model=64 --gin_param d_ff=128 --gin_param num_layers=2

export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
for steps in 0 300; do
  mtf train --model_dir "$work/tuned" --init_from "$work/guessing" --data "$work/train.jsonl" \
    --objective grpo --reward digit_rewards.is_right --max_new_tokens 2 \
    --mesh batch:1 --steps $steps --holdout 0 --gin_param batch_size=256
  mtf eval --model_dir "$work/tuned" --data "$work/test.jsonl" --mesh batch:1
done
