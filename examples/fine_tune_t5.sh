#!/usr/bin/env bash
# Teaches t5-small to write dates as 2021-03-04, on a 2x2 mesh, and exports it in both formats.
# It prints the held-out metrics before and after.
#   examples/fine_tune_t5.sh [FOLDER]
set -euo pipefail
work=${1:-runs/dates}
python3 "$(dirname "${BASH_SOURCE[0]}")/make_pairs.py" dates "$work"

[[ -d $work/t5-small/checkpoints ]] || mtf import --from google-t5/t5-small --model_dir "$work/t5-small"
shape=(--gin_param batch_size=8 --gin_param sequence_length=32)
mtf eval --model_dir "$work/t5-small" --data "$work/test.tsv" --max_new_tokens 16 "${shape[@]}"

mtf train --model_dir "$work/tuned" --init_from "$work/t5-small" --data "$work/train.tsv" \
  --mesh batch:2,model:2 --steps 100 --gin_param learning_rate=0.003 "${shape[@]}"
mtf eval --model_dir "$work/tuned" --data "$work/test.tsv" --max_new_tokens 16

[[ -d $work/huggingface ]] || mtf export --model_dir "$work/tuned" --output "$work/huggingface"
[[ -d $work/saved_model ]] || mtf export --model_dir "$work/tuned" --output "$work/saved_model" \
  --format saved_model --max_new_tokens 16
