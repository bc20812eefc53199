"""What goes on inside a model, as HTML with no script and nothing to fetch.

`mtf inspect` makes a file of these sections, and `mtf serve` puts them into its page.
"""

import base64
from collections.abc import Sequence
from html import escape

import numpy as np

from mtf_lib.data.images.pictures import as_png
from mtf_lib.tools.attention_maps import AttentionMap, ExpertMap, Maps
from mtf_lib.tools.beam_tree import BeamTree, Branch

# With more tokens, a map is drawn smaller and without them.
MOST_LABELLED = 96
_CELL_PIXELS = 13
_UNLABELLED_WIDTH = 480
# The colour of a weight of 1.
_DARK_BLUE = np.array([8, 48, 107])
_EXPERT_COLOURS = 8
_EXPERT_STYLES = "".join(
    f".expert{n} {{ background: hsl({n * 135} 70% 84%) }}\n" for n in range(_EXPERT_COLOURS)
)
STYLE = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; margin: 1.5em min(2em, 4vw) }}
blockquote {{ white-space: pre-wrap; overflow-wrap: anywhere }}
summary {{ font-weight: 600; margin: .6em 0; cursor: pointer; overflow-wrap: anywhere }}
.scrolls {{ overflow-x: auto }}
figure {{ display: inline-grid; grid-template-columns: auto auto; gap: 3px; margin: .75em }}
figcaption {{ align-self: end; color: #555 }}
img {{ image-rendering: pixelated; outline: 1px solid #ccc }}
.keys, .queries {{ font: 11px/{_CELL_PIXELS}px monospace; white-space: pre; text-align: right }}
.keys {{ writing-mode: vertical-lr }}
.piece {{ display: inline-block; margin: 1px; padding: 0 3px; border-radius: 3px; background: #eee;
  font: 13px/1.5 monospace; text-align: center; overflow-wrap: anywhere }}
.piece small {{ display: block; color: #333 }}
.tree, .tree ul {{ list-style: none; margin: 0; padding-left: .9em }}
.tree ul {{ border-left: 2px solid #ccd }}
.tree li {{ margin: .25em 0; min-width: 12em }}
.best > .piece {{ background: #bfe3c6 }}
.dropped > .piece {{ background: none; outline: 1px dashed #bbb; color: #555 }}
.note {{ color: #555; font-size: 13px }}
{_EXPERT_STYLES}"""


def _visible(token: str) -> str:
    """A token as HTML, in which spaces and control characters can be seen."""
    return escape((token if token.isprintable() else repr(token)[1:-1]).replace(" ", "·"))


def _labels(tokens: Sequence[str]) -> str:
    """HTML with a token on each line."""
    return "\n".join(map(_visible, tokens))


def _figure(attention_map: AttentionMap, head: int) -> str:
    """The HTML of one head's weights, of [queries, keys], as a picture beside its tokens."""
    weights = attention_map.weights[head]
    picture = as_png(np.rint(255 - weights[..., None] * (255 - _DARK_BLUE)))
    has_labels = max(weights.shape) <= MOST_LABELLED
    cell = _CELL_PIXELS if has_labels else max(_UNLABELLED_WIDTH // max(weights.shape), 1)
    query_count, key_count = weights.shape
    height = query_count * cell
    width = key_count * cell
    key_labels = _labels(attention_map.keys) if has_labels else ""
    query_labels = _labels(attention_map.queries) if has_labels else ""
    return (
        f"<figure><figcaption>{head}</figcaption>"
        f'<div class="keys">{key_labels}</div>'
        f'<div class="queries">{query_labels}</div>'
        f'<img alt="Head {head}" width="{width}" height="{height}" '
        f'src="data:image/png;base64,{base64.b64encode(picture).decode()}"></figure>'
    )


def _layer(name: str, content: str, is_open: bool) -> str:
    """The HTML of one layer, which folds away under its name."""
    opening = "<details open>" if is_open else "<details>"
    title = f"<summary>{escape(name)}</summary>"
    return f'{opening}{title}<div class="scrolls">{content}</div></details>\n'


def attention_section(maps: Sequence[AttentionMap], open_layers: int) -> str:
    """A figure for each head of each layer. The first `open_layers` are unfolded."""
    layers = (
        _layer(x.name, "".join(_figure(x, n) for n in range(len(x.weights))), place < open_layers)
        for place, x in enumerate(maps)
    )
    return (
        "<p>Each map is one head. A row shows what its token attends to: white is 0, and dark "
        f"blue is 1.</p>\n{''.join(layers)}"
    )


def _routed_token(token: str, gates: np.ndarray) -> str:
    """A token above the numbers of its experts, in the colour of the one with the largest gate."""
    experts = sorted(np.flatnonzero(gates), key=lambda expert: -gates[expert])
    colour = f" expert{experts[0] % _EXPERT_COLOURS}" if experts else ""
    title = ", ".join(f"expert {expert}: {gates[expert]:.3f}" for expert in experts)
    numbers = f"<small>{' '.join(map(str, experts)) or 'none'}</small>"
    return f'<span class="piece{colour}" title="{title}">{_visible(token)}{numbers}</span>'


def experts_section(maps: Sequence[ExpertMap], open_layers: int) -> str:
    """Each layer's tokens with their experts. The first `open_layers` are unfolded."""
    if not maps:
        return "<p>This model has no experts.</p>"
    layers = (
        _layer(x.name, "".join(map(_routed_token, x.tokens, x.gates)), place < open_layers)
        for place, x in enumerate(maps)
    )
    return f"<p>Under each token are its experts, the weightiest first.</p>\n{''.join(layers)}"


def _branch(branch: Branch) -> str:
    """A run of tokens with no fork, and below it the branches that it forks into."""
    tokens = "".join(f'<span class="piece">{_visible(token)}</span>' for token in branch.tokens)
    kind = "best" if branch.is_best else "kept" if branch.is_kept else "dropped"
    forks = f"<ul>{''.join(map(_branch, branch.forks))}</ul>" if branch.forks else ""
    return (
        f'<li class="{kind}">{tokens} <span class="note">{branch.log_prob:.2f}</span>{forks}</li>'
    )


def beam_section(tree: BeamTree) -> str:
    """The tree of a beam search."""
    return (
        "<p>Every text that the beam has held, with its log-probability. Green leads to the best "
        "one, grey to the others that it ended with, and dashed ones were dropped.</p>"
        f'<div class="scrolls"><ul class="tree">{"".join(map(_branch, tree))}</ul></div>'
    )


def as_page(text: str, maps: Maps) -> str:
    """A whole page, with the `text` that the model read above its maps."""
    experts = f"<h2>Experts</h2>{experts_section(maps.experts, len(maps.experts))}"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Attention</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{STYLE}</style><h1>Attention</h1><blockquote>{escape(text)}</blockquote>"
        f"{attention_section(maps.attention, len(maps.attention))}"
        f"{experts if maps.experts else ''}</html>\n"
    )
