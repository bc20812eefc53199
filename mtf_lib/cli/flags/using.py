"""The flags of the commands that measure a trained model, or get outputs from it."""

from mtf_lib.cli.flags.shared import (
    COUNT,
    NAMES,
    PATHS,
    SECONDS,
    AddArgument,
    checkpoint_flag,
    encoding_flag,
    pair_flags,
    reading_flags,
    search_flags,
    template_flag,
    truncate_flag,
    vocab_flag,
)


def eval_flags(add: AddArgument) -> None:
    """Adds those of `mtf eval`."""
    add("--data", **PATHS, help="to evaluate on (default: what the run evaluated on)")
    add("--watch", action="store_true", help="evaluate each checkpoint until the run ends")
    add("--watch_timeout", **SECONDS, default=14_400, help="to wait for one (default: 4 hours)")
    add("--no_decode", action="store_true", help="leave out the metrics of decoded pairs")
    add("--stride", **COUNT, help="score documents in a window that slides by N tokens")
    add("--tasks", **NAMES, help="run these of lm-evaluation-harness instead, or their YAML files")
    add("--include_path", metavar="DIR", help="a folder of your own tasks")
    add("--num_fewshot", **COUNT, help="solved examples before each (default: the task's)")
    add("--limit", **COUNT, help="examples of each task (default: all)")
    add("--chat", action="store_true", help="put the tasks' prompts in the chat template")
    template_flag(add)
    search_flags(add)
    pair_flags(add)
    vocab_flag(add)
    checkpoint_flag(add)


def sample_flags(add: AddArgument) -> None:
    """Adds those of `mtf sample`."""
    add("--prompt", action="append", metavar="TEXT", help="may be repeated (default: none)")
    add(
        "--input",
        metavar="FILE",
        help="prompts, one a line or record; an .npz; images, sounds or clips",
    )
    add(
        "--output",
        metavar="FILE",
        help="for the results (default: standard output); for images or clips, a folder",
    )
    add("--num_images", **COUNT, help="to draw (default: 16, or one for each source of --input)")
    add("--interpolate", **COUNT, help="give N frames from each image of --input to the next")
    add("--label", **NAMES, help="the classes of those images, in turn (default: all)")
    add("--json", action="store_true", help='print a line of {"input", "output"} for each')
    add("--interactive", action="store_true", help="answer each line that is typed")
    add("--chat", action="store_true", help="reply to each prompt, through the chat template")
    add("--system", metavar="TEXT", help="with --chat, the system message")
    template_flag(add)
    add("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 1, or for pairs 0)")
    add("--top_k", **COUNT, default=0, help="choose among the N likeliest tokens")
    add("--top_p", type=float, default=1.0, metavar="P", help="or the fewest that add up to P")
    search_flags(add)
    reading_flags(add)
    add("--n_best", **COUNT, default=1, help="print the N best of the beam")
    truncate_flag(add, "a prompt that is too long (default: start, or for pairs the run's)")
    vocab_flag(add)
    checkpoint_flag(add)


def serve_flags(add: AddArgument) -> None:
    """Adds those of `mtf serve`."""
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", **COUNT, default=8000, help="0 takes a free one (default: 8000)")
    add("--api_key", metavar="KEY", help="that clients must give (default: $MTF_API_KEY)")
    add("--no_api_key", action="store_true", help="serve another --host to anyone, without a key")
    add("--name", help="the model's, which requests must then use (default: the folder's)")
    add("--batch_size", **COUNT, default=16, help="texts decoded at once (default: 16)")
    add("--max_queue", **COUNT, default=256, help="texts that may wait (default: 256)")
    add("--context_length", **COUNT, help="tokens of a text (default: the model's, up to 8192)")
    add("--max_new_tokens", **COUNT, help="the most that a request may ask for (default: any)")
    add("--max_body_bytes", **COUNT, default=2**22, help="of a request (default: 4 MiB)")
    add("--cache_tokens", **COUNT, help="for all texts together (default: 1024 for each)")
    add("--chunk_size", **COUNT, help="tokens read in a step (default: 128 on a CPU, else 512)")
    add("--draft", metavar="DIR", help="a small run of the same vocabulary, to guess tokens")
    add("--guesses", **COUNT, help="at a time (default: 3, or the run's guessing heads)")
    add("--shutdown_timeout", **SECONDS, default=300, help="after SIGTERM (default: 300)")
    template_flag(add)
    checkpoint_flag(add)


def score_flags(add: AddArgument) -> None:
    """Adds those of `mtf score`."""
    add("--input", required=True, metavar="FILE", help="pairs, as --data of train takes them")
    add("--output", metavar="FILE", help="for the results (default: standard output)")
    pair_flags(add)
    vocab_flag(add)
    checkpoint_flag(add)


def classify_flags(add: AddArgument) -> None:
    """Adds those of `mtf classify`."""
    add("--input", **PATHS, help="images, folders, globs, .npz or tfds:NAME; or files of texts")
    add("--prompt", action="append", metavar="TEXT", help="or a text; may be repeated")
    add("--output", metavar="FILE", help="for the results (default: standard output)")
    add("--top_k", **COUNT, default=1, help="the likeliest classes to print (default: 1)")
    add("--json", action="store_true", help='print a line of {"input", "output", "classes"}')
    add("--logits", action="store_true", help='the same, with all the "logits"')
    pair_flags(add)
    checkpoint_flag(add)


def play_flags(add: AddArgument) -> None:
    """Adds those of `mtf play`."""
    add("--episodes", **COUNT, default=100, help="to play (default: 100)")
    add("--environment", metavar="NAME", help="to play in (default: the run's)")
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="of the actions (default: 0, the best action)",
    )
    add("--output", metavar="DIR", help="record the episodes in this new or empty folder")
    add("--films", **COUNT, default=4, help="of those, the ones to draw as GIFs (default: 4)")
    add("--interactive", action="store_true", help="type the actions yourself, with no --model_dir")
    checkpoint_flag(add)


def bleu_flags(add: AddArgument) -> None:
    """Adds those of `mtf bleu`."""
    add("--reference", required=True, metavar="FILE", help="the right translations, one a line")
    add("--translation", metavar="FILE", help="those to score")
    add("--input", metavar="FILE", help="or the texts for each checkpoint of a run to translate")
    add("--checkpoint", metavar="WHICH", help="only one: latest, best, or a step")
    tokenizers = ["intl", "13a", "zh", "char", "none"]
    add("--tokenize", choices=tokenizers, default="intl", help="sacreBLEU's (default: intl)")
    encoding_flag(add)
    search_flags(add)


def attack_flags(add: AddArgument) -> None:
    """Adds those of `mtf attack`."""
    add("--data", **PATHS, help="labelled images (default: what the run evaluated on)")
    add(
        "--attack",
        choices=["fgsm", "pgd", "random"],
        default="pgd",
        help="how images are changed (default: pgd)",
    )
    sizes = {**PATHS, "type": float, "metavar": "LEVELS"}
    add("--epsilon", **sizes, help="the most change to a value of 0 to 255 (default: 0 1 2 4 8 16)")
    add("--steps", **COUNT, help="of pgd, or the draws of random (default: 10)")
    add("--surrogate", metavar="DIR", help="attack this run, and try the results on --model_dir")
    add("--output", metavar="FILE", help="also write some changed images, as one PNG")
    checkpoint_flag(add)
