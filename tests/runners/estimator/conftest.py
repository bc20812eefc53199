import importlib.util

# tests/run.sh runs these in a second environment, which has the extra.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow_estimator") else ["test_*.py"]
