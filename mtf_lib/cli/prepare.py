"""`mtf prepare`."""

import json
from argparse import Namespace

from mtf_lib.core import files
from mtf_lib.core.errors import check_count
from mtf_lib.data.settings import Data
from mtf_lib.data.sources import open_source
from mtf_lib.data.tokenizing import prepare
from mtf_lib.data.vocabulary import has_saved_vocabulary, saved_vocabulary


def run(options: Namespace) -> None:
    check_count("--workers", options.workers, least=0, most=4096)
    folder, source = files.absolute(options.output), open_source(options.data)
    # A vocabulary that an earlier attempt trained is not trained again.
    earlier = saved_vocabulary(folder) if has_saved_vocabulary(folder) else None
    vocabulary = Data(options.data, vocab=options.vocab).vocabulary(earlier)
    corpus = prepare(source, vocabulary, folder, options.workers)
    corpus.report()
    print(json.dumps({"tokens": corpus.size, "vocab_size": vocabulary.size, "folder": folder}))
