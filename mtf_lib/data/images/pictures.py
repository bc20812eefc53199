"""Decoding an image, and fitting it to a model."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Positive, Settings, Whole

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
# The name of the contact sheet in a folder of samples.
SHEET = "sheet.png"
_WIDEST_CROP = 4 / 3
_LEAST_SIDE_ON_A_SHEET = 32
_GAP = 4
# The key and the value of the PNG text that marks a file as written by us.
_SIGNATURE = ("Software", "mtf_lib")

_GIF_MARK = b"Written by mtf_lib"
# Browsers show a quicker GIF slowly.
_LEAST_GIF_MILLISECONDS = 20
# (width, height), as in Pillow.
Size = tuple[int, int]


def decode_image(content: bytes, where: str) -> Image.Image:
    """Decodes an image file as a viewer shows it: upright, and on white where it is transparent.

    `where` names the image in messages.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        image.load()
        image.getexif()
        image.info.pop("exif", None)  # Pillow would write it anew, and fail on a mistyped tag.
        ImageOps.exif_transpose(image, in_place=True)
    except Image.UnidentifiedImageError:
        raise UserError(f"{where} is not an image in any of {', '.join(FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {where}: {str(error).rstrip('.')}.") from error
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
        return Image.fromarray(np.rint(np.clip(np.asarray(image) / 257, 0, 255)).astype(np.uint8))
    if image.mode == "F":
        raise UserError(f"{where} holds floats, whose range is not known. Save it with 8 bits.")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def as_png(values: np.ndarray) -> bytes:
    """Encodes pixels of [rows, columns, colors], from 0 to 255, as a PNG that is marked as ours."""
    file = io.BytesIO()
    info = PngImagePlugin.PngInfo()
    info.add_text(*_SIGNATURE)
    from_array(values.astype(np.uint8)).save(file, "PNG", pnginfo=info)
    return file.getvalue()


def as_gif(frames: Iterable[np.ndarray], per_second: float = 5) -> bytes:
    """Encodes frames of [rows, columns, colors] as an endless GIF that is marked as ours."""
    file = io.BytesIO()
    images = (from_array(frame.astype(np.uint8)) for frame in frames)
    timing = {"duration": max(round(1000 / per_second), _LEAST_GIF_MILLISECONDS), "loop": 0}
    next(images).save(file, "GIF", append_images=images, save_all=True, comment=_GIF_MARK, **timing)
    return file.getvalue()


def contact_sheet(pictures: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Pictures of [rows, columns, colors] side by side, row by row, with grey lines between.

    Each is enlarged to the size of the largest, and small ones further, with no smoothing.
    """
    height, width, colors = max(x.shape for x in pictures)
    zoom = -(-_LEAST_SIDE_ON_A_SHEET // max(height, width))
    size = width * zoom, height * zoom
    cell_width, cell_height = (side + _GAP for side in size)
    rows = -(-len(pictures) // columns)
    whole = columns * cell_width + _GAP, rows * cell_height + _GAP
    sheet = Image.new("RGB" if colors == 3 else "L", whole, "silver")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        enlarged = from_array(picture.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
        sheet.paste(enlarged, (column * cell_width + _GAP, row * cell_height + _GAP))
    return np.asarray(sheet).reshape(sheet.height, sheet.width, colors)


def is_own_picture(content: bytes) -> bool:
    """Whether a file has the mark that `as_png` or `as_gif` writes, and so is safe to overwrite."""
    if content.startswith(b"GIF"):
        return _GIF_MARK in content[:1024]
    return "\0".join(_SIGNATURE).encode() in content[:100]


def from_array(values: np.ndarray) -> Image.Image:
    """An image of uint8 pixels: [rows, columns], or [rows, columns, colors]."""
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def centre_crop(image: Image.Image, size: Size, share: float) -> Image.Image:
    """Scales an image and crops its centre to `size`, rounding as `transformers` does.

    The crop covers `share` of the side that leaves the least room.
    """
    width, height = size
    min_width = int(width / share)
    min_height = int(height / share)
    if min_height * image.width >= min_width * image.height:
        scaled_width = max(min_height * image.width // image.height, 1)
        scaled_height = max(min_height, 1)
    else:
        scaled_width = max(min_width, 1)
        scaled_height = max(min_width * image.height // image.width, 1)
    left = (scaled_width - width) // 2
    top = (scaled_height - height) // 2
    box = (left, top, left + width, top + height)
    if max(scaled_width, scaled_height) > 16 * max(size):
        # Scaled whole, a thin strip could fill the memory, so only the crop is scaled.
        unscaled_box = np.array(box) * image.width / scaled_width
        unscaled_box = np.minimum(unscaled_box, (*image.size, *image.size))
        return image.resize(size, Image.Resampling.BICUBIC, tuple(unscaled_box))
    return image.resize((scaled_width, scaled_height), Image.Resampling.BICUBIC).crop(box)


def fitted(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """The centre of an image, as bytes of `shape`: [rows, columns, colors]."""
    rows, columns, colors = shape
    image = image.convert("RGB" if colors == 3 else "L")
    if image.size != (columns, rows):
        image = centre_crop(image, (columns, rows), share=1)
    return np.asarray(image).reshape(shape)


@dataclass(frozen=True)
class Augmentation(Settings):
    """Random changes to training images, by the seed, the epoch and the image's number.

    Attributes:
        flip: Mirror half of them, left to right.
        shift: Move each by up to this many pixels each way. Black fills the gap.
        least_area: Below 1, take a part with at least this share of the area, and a shape from
            3:4 to 4:3, in the place of the centre.
    """

    flip: bool = False
    shift: Annotated[int, Whole(least=0, most=2**14)] = 0
    least_area: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.least_area > 1:
            raise UserError(f"Augmentation.least_area is at most 1, not {self.least_area}.")

    def random_crop(
        self, image: Image.Image, size: Size, generator: np.random.RandomState
    ) -> Image.Image:
        """A crop of random area, aspect ratio and position, resized to `size`."""
        area = generator.uniform(self.least_area, 1) * image.width * image.height
        aspect_ratio = _WIDEST_CROP ** generator.uniform(-1, 1)
        sides = np.minimum(np.sqrt([area * aspect_ratio, area / aspect_ratio]), image.size)
        top_left = generator.uniform(size=2) * (image.size - sides)
        bottom_right = np.minimum(top_left + sides, image.size)
        return image.resize(size, Image.Resampling.BICUBIC, (*top_left, *bottom_right))

    def shift_and_flip(self, image: Image.Image, generator: np.random.RandomState) -> Image.Image:
        """The image after a random shift and, with `flip`, a random mirroring."""
        left, top = generator.randint(-self.shift, self.shift + 1, 2).tolist()
        image = image.crop((left, top, left + image.width, top + image.height))
        return ImageOps.mirror(image) if self.flip and generator.randint(2) else image
