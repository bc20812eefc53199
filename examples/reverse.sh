#!/usr/bin/env bash
# Trains a small encoder-decoder from scratch to reverse strings, and prints its held-out metrics.
#   examples/reverse.sh [FOLDER]
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}") work=${1:-runs/reverse}
python3 "$here/make_pairs.py" reversals "$work" --held_out 1000

mtf train --model_dir "$work/run" --gin_file "$here/reverse.gin" --data "$work/train.tsv" --steps 2000
mtf eval --model_dir "$work/run" --data "$work/test.tsv"
