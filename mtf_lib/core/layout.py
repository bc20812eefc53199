"""Meshes of devices, and layouts that say which dimensions are split over them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.core.stacking import STAGED_LAYERS
from mtf_lib.system.errors import UserError, suggest

Axes = tuple[str, ...]
NamedSizes = Iterable[tuple[str, int]]

MAX_DEVICES = 65_536
MAX_AXES = 16
# A layout may name these even if the mesh or the model lacks them, so one layout serves many.
STANDARD_AXES = frozenset({"batch", "model", "stage"})
STANDARD_DIMENSIONS = frozenset(
    {"batch", "length", "d_model", "d_ff", "heads", "d_kv", "vocab", "experts", "expert_hidden"}
    | {"expert_clusters", "rows", "columns", "channels", "layers"}
    | {"units", "slot_width", "nodes", "codes", "directions"}
)
DEFAULT_LAYOUT = "batch:batch,heads:model,d_ff:model,vocab:model,experts:batch,expert_hidden:model"
# On a mesh with the axis `stage`, the default layout also makes a pipeline.
_DEFAULT_WITH_STAGES = f"{DEFAULT_LAYOUT},layers:stage"
AUTO = "auto"
# Before a dimension's name in a rule, this splits weights further while they are stored.
STORED = "stored."
# A dimension named with this and a mesh axis is split over that axis, whatever the layout.
ON_AXIS = "_on."
# Routing groups, and the same once they have been sent to the experts of other devices.
GROUPS = "_groups"
SENT = "_from"
# The parts of a routing group that lie on different devices.
PIECES = "_pieces"

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


def counts_rows(dimension: str) -> bool:
    """Whether a dimension indexes the batch's examples, so that a microbatch has only part of it.

    Besides `batch`, these are expert routing groups and dimensions tied to a mesh axis by name.
    """
    return dimension in ("batch", GROUPS) or dimension.removeprefix(SENT).startswith(ON_AXIS)


def is_private(dimension: str) -> bool:
    """Whether a dimension's name begins with '_': internal to a layer, and barred from layouts."""
    return dimension.removeprefix(STORED).startswith("_")


def without_private_rules(layout: str) -> str:
    """Drops the rules for layer-internal ('_'-prefixed) dimensions from a 'dim:axis,...' layout."""
    rules = re.split("[,;]", layout)
    return ",".join(rule for rule in rules if not is_private(rule.strip()))


def _parse_pairs(
    kind: str, text: str, key_pattern: str, value_pattern: str, example: str
) -> Iterator[tuple[str, str]]:
    """The keys and values of a text such as 'a:b,c:d'. `kind` and `example` are for messages."""
    if not isinstance(text, str):
        raise UserError(f"A {kind} is a string such as '{example}', not {text!r}.")
    for part in map(str.strip, re.split("[,;]", text)):
        if not part:
            continue
        match = re.fullmatch(rf"(?P<key>{key_pattern})\s*:\s*(?P<value>{value_pattern})", part)
        if not match:
            raise UserError(f"Cannot read '{part}' in {kind} '{text}'. Write it like '{example}'.")
        yield match["key"], match["value"]


def _traffic_of(dimension: str) -> int:
    """A rough measure of the communication that splitting a dimension costs.

    Splitting the batch costs one sum of gradients a step, which nothing waits for. Stored splits,
    experts and length exchange something in every layer, and any other split sums the activations
    several times in each.
    """
    if dimension == "batch":
        return 0
    return 1 if dimension.startswith(("length", "expert", STORED)) else 100


@dataclass(frozen=True)
class DeviceMesh:
    """A grid of devices with named axes. Devices are numbered with the last axis fastest."""

    axes: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        if len(self.axes) > MAX_AXES:
            raise UserError(f"A mesh has at most {MAX_AXES} axes, not {len(self.axes)}.")
        for name, size in self.axes:
            if size < 1:
                raise UserError(f"Axis '{name}' of mesh '{self}' needs a size of 1 or more.")
            if self.names.count(name) > 1:
                raise UserError(f"Mesh '{self}' has two axes named '{name}'.")
        if self.size > MAX_DEVICES:
            raise UserError(f"Mesh '{self}' has {self.size} devices; the limit is {MAX_DEVICES}.")

    @classmethod
    def parse(cls, text: str) -> "DeviceMesh":
        """Reads a mesh such as 'batch:2,model:4'."""
        pairs = _parse_pairs("mesh", text, _NAME, "[0-9]{1,18}", "batch:2,model:4")
        return cls(tuple((name, int(size)) for name, size in pairs))

    def __str__(self) -> str:
        return ",".join(f"{name}:{size}" for name, size in self.axes)

    @property
    def names(self) -> Axes:
        return tuple(name for name, _ in self.axes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.sizes)

    def ways(self, axes: Iterable[str]) -> int:
        """The number of slices that a split over these mesh axes gives; unknown axes count as 1."""
        sizes = dict(self.axes)
        return math.prod(sizes.get(axis, 1) for axis in axes)

    def coordinate(self, device: int, axes: Axes) -> int:
        """The index of the slice that `device` holds of a dimension split over `axes`.

        `axes` go from outermost to innermost. `device` is a device's number, or a tensor of one.
        """
        part = 0
        for axis in axes:
            stride = math.prod(self.sizes[self.names.index(axis) + 1 :])
            part = part * self.ways([axis]) + device // stride % self.ways([axis])
        return part


@dataclass(frozen=True)
class Layout:
    """Rules from tensor dimensions to mesh axes. A dimension with no rule is replicated.

    `batch:x+y` splits a dimension over two axes, `x` the outer. `stored.d_model:x` splits
    variables further while they are stored; they are gathered where they are used.
    """

    rules: tuple[tuple[str, Axes], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Reads a layout such as 'batch:batch,heads:model'."""
        dimension_pattern = rf"(?:{re.escape(STORED)})?{_NAME}"
        axes_pattern = rf"{_NAME}(?:\s*\+\s*{_NAME})*"
        example = "batch:batch,heads:model"
        rules: dict[str, Axes] = {}
        for name, joined in _parse_pairs("layout", text, dimension_pattern, axes_pattern, example):
            if is_private(name):
                raise UserError(
                    f"Layout '{text}' names the dimension '{name}'. One that begins with an "
                    "underscore is private: splitting it would change the results."
                )
            if name in rules:
                raise UserError(
                    f"Layout '{text}' has two rules for '{name}'. To split it over several axes, "
                    f"write '{name}:{'+'.join(rules[name])}+{joined}'."
                )
            rules[name] = tuple(axis.strip() for axis in joined.split("+"))
            if len(set(rules[name])) < len(rules[name]):
                raise UserError(f"Layout rule '{name}:{joined}' names an axis twice.")
        return cls(tuple(rules.items()))

    def __str__(self) -> str:
        return ",".join(f"{name}:{'+'.join(axes)}" for name, axes in self.rules)

    @property
    def axis_names(self) -> Axes:
        """The mesh axes that its rules name, each once."""
        return tuple(dict.fromkeys(axis for _, axes in self.rules for axis in axes))


@dataclass(frozen=True)
class Placement:
    """A layout on a mesh: it knows how any tensor is split."""

    mesh: DeviceMesh = DeviceMesh()
    layout: Layout = Layout()

    def __post_init__(self) -> None:
        for axis in self.layout.axis_names:
            if axis not in self.mesh.names and axis not in STANDARD_AXES:
                raise UserError(
                    f"Layout '{self.layout}' names the axis '{axis}', which mesh '{self.mesh}' "
                    f"does not have.{suggest(axis, self.mesh.names)}"
                )

    @classmethod
    def parse(cls, mesh: str, layout: str = DEFAULT_LAYOUT) -> "Placement":
        """Reads a mesh and a layout from their texts."""
        return cls.of(DeviceMesh.parse(mesh), Layout.parse(layout))

    @classmethod
    def of(cls, mesh: DeviceMesh, layout: Layout) -> "Placement":
        """A layout on a mesh. The default one gains `layers:stage` if the mesh has that axis."""
        if "stage" in mesh.names and str(layout) == DEFAULT_LAYOUT:
            layout = Layout.parse(_DEFAULT_WITH_STAGES)
        return cls(mesh, layout)

    def without(self, dimension: str) -> "Placement":
        """The same placement, but with no rule for `dimension`."""
        rules = tuple((name, axes) for name, axes in self.layout.rules if name != dimension)
        return Placement(self.mesh, Layout(rules))

    def axes(self, dimension: str) -> Axes:
        """The mesh axes that split `dimension`, outermost first, without those of size 1.

        `stored.NAME` gets the axes of NAME and then those of its own rule. `_on.AXIS` is always
        split over AXIS, whatever the layout.
        """
        if dimension.startswith(ON_AXIS):
            return (dimension.removeprefix(ON_AXIS),)
        if dimension == STAGED_LAYERS:
            dimension = "layers"
        rules = dict(self.layout.rules)
        named = rules.get(dimension.removeprefix(STORED), ()) + rules.get(dimension, ())
        return tuple(axis for axis in dict.fromkeys(named) if self.mesh.ways([axis]) > 1)

    def ways(self, dimension: str) -> int:
        """The number of parts that a dimension is split into."""
        return self.mesh.ways(self.axes(dimension))

    def slice_shape(self, shape: NamedSizes) -> list[int]:
        """The shape of one device's slice of a tensor with these (name, size) dimensions."""
        return [size // self.ways(name) for name, size in shape]

    def slice_bytes(self, x: Any) -> int:
        """The bytes that a device holds of a tensor or a variable."""
        return math.prod(self.slice_shape(x.shape)) * x.dtype.size

    def round_up(self, dimension: str, size: int) -> int:
        """Rounds `size` up to a multiple of the number of slices that `dimension` is split into."""
        return size + -size % self.ways(dimension)

    @property
    def axes_by_traffic(self) -> Axes:
        """The mesh axes sorted by their estimated communication, the busiest last.

        Runners use this order to place the busiest axis on neighbouring devices.
        """

        def traffic(axis: str) -> int:
            names = [name for name, axes in self.layout.rules if axis in axes]
            # Stages pass on activations only once for many layers.
            return -1 if "layers" in names else sum(map(_traffic_of, names))

        return tuple(sorted(self.mesh.names, key=traffic))

    @property
    def idle_axes(self) -> Axes:
        """Axes that no rule uses, so that their devices all do the same work."""
        used = self.layout.axis_names
        return tuple(name for name, size in self.mesh.axes if size > 1 and name not in used)

    def split(self, shape: NamedSizes) -> tuple[Axes, ...]:
        """The mesh axes that split each dimension of a tensor. Refuses one that cannot be split."""
        dimensions = list(shape)
        self.check_shapes([dimensions])
        return tuple(self.axes(name) for name, _ in dimensions)

    @property
    def stores_finer(self) -> bool:
        """Whether weights are stored in more parts than they are used in, and so are gathered."""
        names = [name for name, _ in self.layout.rules if name.startswith(STORED)]
        return any(self.ways(name) > self.ways(name.removeprefix(STORED)) for name in names)

    def stored_names(self, names: Sequence[str]) -> list[str]:
        """A weight's dimension names in storage: `stored.NAME` for those that are split further.

        A layout's `stored.` rules slice weights while they are not in use, as in FSDP. A rule is
        skipped if another of the weight's dimensions is already split over its mesh axis.
        """
        stored = list(names)
        for position, name in enumerate(names):
            extra_axes = set(self.axes(STORED + name)) - set(self.axes(name))
            taken_axes = {axis for other in stored for axis in self.axes(other)}
            if extra_axes and extra_axes.isdisjoint(taken_axes):
                stored[position] = STORED + name
        return stored

    def check_shapes(self, shapes: Iterable[NamedSizes]) -> None:
        """Raises one error that lists every way in which these shapes cannot be split.

        A size must be divisible by its number of slices, and two dimensions of one shape may not be
        split over the same mesh axis.
        """
        problems: dict[object, str] = {}  # By what each is about, so that it is told once.
        for shape in shapes:
            dimensions = list(shape)
            dimension_on: dict[str, str] = {}
            for name, size in dimensions:
                axes = self.axes(name)
                ways = self.mesh.ways(axes)
                if size % ways:
                    problems[name, size] = (
                        f"dimension '{name}' has size {size}, which mesh axis "
                        f"'{'+'.join(axes)}' of size {ways} does not divide"
                    )
                    if name == "batch":
                        problems[name, size] += " (change batch_size, or give another --mesh)"
                for axis in axes:
                    if axis in dimension_on:
                        rival = dimension_on[axis]
                        listed = ", ".join(f"{other}={length}" for other, length in dimensions)
                        problems.setdefault(
                            frozenset((rival, name)),
                            f"dimensions '{rival}' and '{name}' are both split over mesh "
                            f"axis '{axis}', but they meet in [{listed}]",
                        )
                    dimension_on[axis] = name
        if problems:
            raise UserError(
                f"Layout '{self.layout}' does not fit mesh '{self.mesh}': "
                f"{'; '.join(problems.values())}."
            )

    def check_names(self, dimensions: Iterable[str]) -> None:
        """Refuses a rule for a dimension that is neither standard nor among `dimensions`."""
        known = STANDARD_DIMENSIONS | {name.removeprefix(STORED) for name in dimensions}
        known = frozenset(name for name in known if not is_private(name))
        for rule, _ in self.layout.rules:
            name = rule.removeprefix(STORED)
            if name not in known:
                listed = ", ".join(sorted(known))
                raise UserError(
                    f"Layout '{self.layout}' names the dimension '{name}', which the model does "
                    f"not have.{suggest(name, known)} The dimensions are: {listed}."
                )
