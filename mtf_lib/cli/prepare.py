"""`mtf prepare`."""

import json
from argparse import Namespace
from contextlib import suppress

from mtf_lib.cli.common import field_names
from mtf_lib.data.preparing import prepare
from mtf_lib.data.reading import IdMeanings
from mtf_lib.data.settings import Data
from mtf_lib.data.tokenizing import is_prepared
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.stored import DamagedError


def run(options: Namespace) -> None:
    """Tokenizes `--data` into the folder `--output`, and prints what that holds."""
    check_count("--workers", options.workers, least=0, most=4096)
    data = Data(
        options.data,
        fields=field_names(options) or (),
        vocab=options.vocab,
        encoding=options.encoding,
        sheet=options.sheet,
        quotes=options.quotes,
    )
    folder = files.absolute(options.output)
    # A vocabulary that an earlier attempt trained is not trained again.
    earlier = None
    with suppress(DamagedError):  # That attempt may have ended before it had saved one.
        earlier = saved_vocabulary(folder) if is_prepared(folder) else None
    vocabulary = data.vocabulary(earlier)
    source = data.source(ids=IdMeanings(vocabulary))
    corpus = prepare(source, vocabulary, folder, options.workers)
    corpus.report(source.notes)
    print(json.dumps({"tokens": corpus.size, "vocab_size": vocabulary.size, "folder": folder}))
