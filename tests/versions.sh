#!/usr/bin/env bash
# Runs the quick tests in new environments, at the ends of what setup.cfg allows. Needs uv.
#   tests/versions.sh [CASE [PYTEST_ARGUMENTS]]    CASE is lowest, lowest-estimator or a Python version
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE

if (($# == 0)); then
  for name in lowest lowest-estimator 3.10 3.12 3.13 3.14; do tests/versions.sh "$name"; done
  exit
fi
name=$1 python=3.10 tests=()
extras=test,datasets,serve,clients,sweep,audio,video,rl
shift
case $name in
  lowest) wanted=(--resolution=lowest-direct -e ".[$extras]" tensorflow==2.20.0 jax==0.6.2) ;;
  lowest-estimator)
    wanted=(--resolution=lowest-direct -e '.[estimator,test]')
    (($#)) || tests=(tests/runners/estimator tests/compat tests/data tests/layers)
    ;;
  *) python=$name wanted=(-e ".[$extras]") ;;
esac
uv venv --quiet --clear --python "$python" ".venv-$name"
uv pip install --quiet --python ".venv-$name" "${wanted[@]}"
uv pip list --quiet --python ".venv-$name" | grep -E '^(jax|numpy|tensorflow) '
XLA_FLAGS=--xla_backend_optimization_level=0 ".venv-$name/bin/python" -m pytest -n 2 "${tests[@]}" "$@"
