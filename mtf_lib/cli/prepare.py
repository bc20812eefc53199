"""`mtf prepare`."""

import json
from argparse import Namespace

from mtf_lib.cli.common import field_names
from mtf_lib.data.settings import Data
from mtf_lib.data.tokenizing import prepare
from mtf_lib.data.vocabulary.saved import has_saved_vocabulary, saved_vocabulary
from mtf_lib.system import files
from mtf_lib.system.checks import check_count


def run(options: Namespace) -> None:
    check_count("--workers", options.workers, least=0, most=4096)
    data = Data(options.data, fields=field_names(options) or (), vocab=options.vocab)
    folder, source = files.absolute(options.output), data.source()
    # A vocabulary that an earlier attempt trained is not trained again.
    earlier = saved_vocabulary(folder) if has_saved_vocabulary(folder) else None
    vocabulary = data.vocabulary(earlier)
    corpus = prepare(source, vocabulary, folder, options.workers)
    corpus.report()
    print(json.dumps({"tokens": corpus.size, "vocab_size": vocabulary.size, "folder": folder}))
