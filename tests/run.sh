#!/usr/bin/env bash
# Installs what the tests need, and runs them under both runners. Arguments go to pytest:
#   tests/run.sh -m slow    also installs PyTorch and upstream, to compare with
# The second environment needs Python 3.10 or 3.11. ESTIMATOR_PYTHON names one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE # Many tests start a process.

old_python=""
for candidate in ${ESTIMATOR_PYTHON:+"$ESTIMATOR_PYTHON"} python3 python3.11 python3.10; do
  if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 12))' 2>/dev/null; then
    old_python=$candidate
    break
  fi
done

if [[ $old_python ]]; then
  PYTHON=$old_python launch/install.sh .venv-estimator estimator,test &
  installing=$!
fi
launch/install.sh .venv test,lint,datasets,serve,clients,sweep,audio,video,rl
if [[ " $* " != *" -m slow "* ]]; then
  export XLA_FLAGS="--xla_backend_optimization_level=0 ${XLA_FLAGS:-}" # Compiling is the most of it.
else
  launch/install.sh .venv peers,harness,wandb,mlflow
  if [[ $old_python && -z ${UPSTREAM_PYTHON:-} ]]; then
    export UPSTREAM_PYTHON=$PWD/.venv-upstream/bin/python
    [[ -x $UPSTREAM_PYTHON ]] || "$old_python" -m venv .venv-upstream
    "$UPSTREAM_PYTHON" -m pip install --quiet --requirement benchmarks/requirements-upstream.txt
  fi
fi
[[ -z $old_python ]] || wait "$installing"
.venv/bin/python -m pytest -n 2 "$@"

if [[ -z $old_python ]]; then
  echo "The estimator runner was NOT tested: there is no Python 3.10 or 3.11." >&2
  [[ -z ${CI:-} ]]
  exit
fi
under_estimator() {
  XLA_PYTHON=$PWD/.venv/bin/python .venv-estimator/bin/python -m pytest -n 2 "$@" \
    || [[ $? == 5 && $selecting ]] # The arguments may select none of them.
}
# Beside its own tests, those that use whichever runner is installed.
selecting=$*
under_estimator "$@" tests/runners/estimator tests/runners/test_collectives.py \
  tests/core/test_random.py tests/compat tests/test_combinations.py
if [[ " $* " == *" -m slow "* ]]; then
  launch/install.sh .venv-estimator estimator,test,audio,rl
  under_estimator "$@" -m "" tests/layers tests/moe/test_splits.py tests/families \
    tests/media/test_splits.py tests/media/test_play.py tests/test_job_combinations.py
fi
