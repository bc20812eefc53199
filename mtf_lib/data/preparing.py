"""`mtf prepare`: a tokenized corpus in a folder of the user's."""

from mtf_lib.data import corpus
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.shard_text import Tokenization
from mtf_lib.data.tokenizing import (
    JOINED_FOLDER,
    ORIGIN_FILE,
    differs_when_joined,
    origin_digest,
    tokenize,
)
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.saved import save_vocabulary
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def prepare(source: Source, vocabulary: Vocabulary, folder: str, threads: int = 0) -> Corpus:
    """Tokenizes into a folder of the user's, going on from where an earlier attempt ended."""
    origin = {"origin": origin_digest(source, vocabulary)}
    earlier = stored.read_record(f"{folder}/{ORIGIN_FILE}", corpus.FORMAT_VERSION)
    if earlier is None:
        files.make_folder(folder)
        if any(not name.endswith(".tmp") for name in files.list_folder(folder)):
            raise UserError(f"{folder} already holds other files. Choose an empty folder.")
        stored.write_record(f"{folder}/{ORIGIN_FILE}", corpus.FORMAT_VERSION, origin)
    elif earlier != origin:
        raise UserError(
            f"{folder} was prepared from other data, or with another vocabulary. "
            "Delete it, or choose another folder."
        )
    if not files.exists(f"{folder}/{corpus.MANIFEST}"):
        save_vocabulary(vocabulary, folder)
        # It is to serve any model, so each pair's two texts are tokenized apart.
        tokenize(source, Tokenization(vocabulary, Seq2SeqExamples()), folder, threads)
    prepared = Corpus(folder, vocabulary, source.name)
    joined = f"{folder}/{JOINED_FOLDER}"
    if prepared.version == 1:
        log.warning(
            "%s was finished in format version 1, which misread some files, such as instructions. "
            "It stays as it is. To read the data by today's rules, choose another folder.",
            folder,
        )
    needs_joined = prepared.version > 1 and differs_when_joined(prepared)
    if needs_joined and not files.exists(f"{joined}/{corpus.MANIFEST}"):
        files.make_folder(joined)
        tokenize(source, Tokenization(vocabulary, ContinuationExamples()), joined, threads)
    return prepared
