"""Attention maps as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from html import escape

import numpy as np

from mtf_lib.data.images.pictures import as_png
from mtf_lib.tools.attention_maps import AttentionMap

# With more tokens, a map is drawn smaller and without them.
_MOST_LABELLED = 96
_CELL_PIXELS = 13
_UNLABELLED_WIDTH = 480
# The colour of a weight of 1.
_DARK_BLUE = np.array([8, 48, 107])
_STYLE = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; margin: 2em }}
summary {{ font-weight: 600; margin: .6em 0; cursor: pointer }}
figure {{ display: inline-grid; grid-template-columns: auto auto; gap: 3px; margin: .75em }}
figcaption {{ align-self: end; color: #555 }}
img {{ image-rendering: pixelated; outline: 1px solid #ccc }}
.keys, .queries {{ font: 11px/{_CELL_PIXELS}px monospace; white-space: pre; text-align: right }}
.keys {{ writing-mode: vertical-lr }}
"""


def _labels(tokens: Sequence[str]) -> str:
    """HTML with a token on each line, in which spaces and control characters can be seen."""
    visible = (token if token.isprintable() else repr(token)[1:-1] for token in tokens)
    return escape("\n".join(token.replace(" ", "·") for token in visible))


def _figure(attention_map: AttentionMap, head: int) -> str:
    """The HTML of one head's weights, of [queries, keys], as a picture beside its tokens."""
    weights = attention_map.weights[head]
    picture = as_png(np.rint(255 - weights[..., None] * (255 - _DARK_BLUE)))
    has_labels = max(weights.shape) <= _MOST_LABELLED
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


def _section(attention_map: AttentionMap) -> str:
    """The HTML of one layer: its name, and a figure for each head."""
    figures = "".join(_figure(attention_map, head) for head in range(len(attention_map.weights)))
    return f"<details open><summary>{escape(attention_map.name)}</summary>{figures}</details>\n"


def as_page(text: str, maps: Sequence[AttentionMap]) -> str:
    """The whole page, with the `text` that the model read above a section for each layer."""
    sections = map(_section, maps)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Attention</title>'
        f"<style>{_STYLE}</style><h1>Attention</h1><blockquote>{escape(text)}</blockquote>"
        "<p>Each map is one head. A row shows what its token attends to: white is 0, and dark "
        f"blue is 1.</p>\n{''.join(sections)}</html>\n"
    )
