"""Imports Hugging Face's `datasets` so that it reports nothing to its makers."""

import os
from typing import Any


def import_datasets() -> Any:
    """The module `datasets`, with its telemetry off."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    # It would otherwise count each load, of local files too, by a request to a server.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets
