"""Models whose layers differ: some with a window or with experts, and some without."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mtf_lib.exchange.settings import ForeignSettings, Gin
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.block import Block
from mtf_lib.layers.stack import MAX_LAYERS, Stack
from mtf_lib.system.errors import UserError

SLIDING = "sliding_attention"
FULL = "full_attention"
# No published model repeats a longer pattern of layers.
_LONGEST_CYCLE = 16


class BlockKind(NamedTuple):
    """The gin names of a block's two sublayers, such as 'LocalAttention' and 'FeedForward'."""

    attention: str
    feed_forward: str

    @property
    def scope(self) -> str:
        """The gin scope of such blocks, in a model that has others too."""
        reach = "local" if self.attention == "LocalAttention" else "full"
        return f"{reach}_experts" if self.feed_forward == "MixtureOfExperts" else reach

    @property
    def sublayers(self) -> Gin:
        """The value of `Block.sublayers`."""
        return Gin(
            f"[('attention', @{self.attention}()), ('feed_forward', @{self.feed_forward}())]"
        )


def layer_count(config: ForeignSettings, name: str = "num_hidden_layers") -> int:
    """The number of layers that a config's setting `name` gives. Refuses one beyond our limit."""
    count = config.count(name)
    if count > MAX_LAYERS:
        raise UserError(f"{config.path}: '{name}' is {count}, and the limit is {MAX_LAYERS}.")
    return count


def _leading_and_cycle(
    kinds: Sequence[BlockKind],
) -> tuple[Sequence[BlockKind], Sequence[BlockKind]]:
    """The shortest way to write a list of layers as some that come once, and a cycle after them."""
    ways = []
    for period in range(1, min(len(kinds), _LONGEST_CYCLE) + 1):
        start = len(kinds) - period
        while start and kinds[start - 1] == kinds[start - 1 + period]:
            start -= 1
        ways.append((start + period, start, period))
    _, start, period = min(ways)
    return kinds[:start], kinds[start : start + period]


def block_bindings(kinds: Sequence[BlockKind]) -> dict[str, Any]:
    """The gin bindings that give a `Stack` a block of each of these `kinds`, in order."""
    if len(set(kinds)) == 1:
        alike = {"Block.sublayers": kinds[0].sublayers, "Stack.block": Gin("@Block()")}
        return alike | {"Stack.first_blocks": []}

    def listed(some: Sequence[BlockKind]) -> Gin:
        return Gin(f"[{', '.join(f'@{kind.scope}/Block()' for kind in some)}]")

    leading, cycle = _leading_and_cycle(kinds)
    bindings = {f"{kind.scope}/Block.sublayers": kind.sublayers for kind in kinds}
    return bindings | {"Stack.first_blocks": listed(leading), "Stack.block": listed(cycle)}


def attention_bindings(
    kinds: Sequence[BlockKind], settings: dict[str, Any], window: int | None
) -> dict[str, Any]:
    """Binds `settings` for each class of attention among `kinds`, and a local one's `window`."""
    classes = dict.fromkeys(kind.attention for kind in kinds)
    bindings = {f"{cls}.{name}": value for cls in classes for name, value in settings.items()}
    return bindings | ({"LocalAttention.radius": window} if "LocalAttention" in classes else {})


def windowed_layers(config: ForeignSettings, by_default: list[bool]) -> list[bool]:
    """Whether each layer has a window, as a config's `layer_types` says, or else `by_default`."""
    types = config.get("layer_types", None)
    if types is None:
        return by_default
    is_list = isinstance(types, list) and all(kind in (SLIDING, FULL) for kind in types)
    if not is_list or len(types) != len(by_default):
        config.refuse("layer_types")
        return by_default
    return [kind == SLIDING for kind in types]


def has_sublayer(block: Block, layer_class: type) -> bool:
    """Whether any of a block's sublayers is of that class."""
    return any(isinstance(sublayer, layer_class) for sublayer in block.flat_sublayers)


def layer_types(stack: Stack) -> list[str]:
    """The value of `layer_types` in `config.json`, which says which layers have a window."""
    return [SLIDING if has_sublayer(block, LocalAttention) else FULL for block in stack.layers]


def window_of(stack: Stack) -> int | None:
    """The window of the stack's first layer that has one. None if none has."""
    return next((x.radius for x in stack.sublayers if isinstance(x, LocalAttention)), None)
