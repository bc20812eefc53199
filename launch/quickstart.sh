#!/usr/bin/env bash
# Installs, trains a small model on a 2x2 mesh, evaluates it on held-out text, and prints a sample.
#   launch/quickstart.sh [TEXT_FILE]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
data=()
if (($# > 1)) || [[ $# == 1 && ! -e $1 ]]; then
  echo "Usage: $0 [TEXT_FILE], with a file that exists." >&2
  exit 2
elif (($#)); then
  data=("--data=$1")
fi

"$root/launch/install.sh" "$root/.venv"
mtf=$root/.venv/bin/mtf
mkdir -p "$root/runs"
run=$(mktemp -d "$root/runs/quickstart-XXXX")

# The CPU stands in for four devices, whatever accelerators there are.
export JAX_PLATFORMS=cpu
"$mtf" train --model_dir "$run" --gin_file models/lm_char_quick.gin --mesh batch:2,model:2 \
  ${data[@]+"${data[@]}"} --holdout 0.1 --steps 700 --eval_every 0
"$mtf" eval --model_dir "$run"
"$mtf" sample --model_dir "$run" --prompt "The " --max_new_tokens 300 --temperature 0.8
printf '\nFor more: %q sample --model_dir %q --prompt "Your text"\n' "$mtf" "$run" >&2
