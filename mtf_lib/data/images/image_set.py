"""Images that can be read in any order, wherever they come from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from PIL import Image

# A class's name, its number, or none.
Label = str | int | None


@dataclass(frozen=True)
class ImageSet:
    """Images that can be read in any order.

    Attributes:
        identity: A text that tells these images from others.
        read: Gives the image with a number, and its label.
        where: What messages call the image with a number.
        names: The names of its classes, if it labels by name.
        numbers: The class numbers that it uses, if it labels by number.
        class_problem: A message on why its classes cannot be told, if they cannot.
        is_arrays: Its images come from arrays, and so may have the model's size already.
        open_sources: Gives the images from which these are to be made, if there are any.
    """

    identity: str
    size: int
    read: Callable[[int], tuple[Image.Image, Label]]
    where: Callable[[int], str]
    names: Sequence[str] = ()
    numbers: Sequence[int] = ()
    class_problem: str = ""
    is_arrays: bool = False
    open_sources: Callable[[], "ImageSet"] | None = None


def sort_class_names(names: Iterable[str]) -> list[str]:
    """The distinct names in order: by value if all are numbers, and otherwise as texts."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct
