import io
import logging
import struct

import numpy as np
import pytest
from PIL import Image

from mtf_lib.data.images.pictures import Augmentation, decode_image
from mtf_lib.data.images.sources import class_names, open_images
from mtf_lib.models.images.resnet import ResNet
from mtf_lib.system.errors import UserError
from tests.images import LABELS, NAMES, PICTURES, write_folders, write_npz

EXAMPLES = ResNet(image_size=8, classes=NAMES).example_format
EXPECTED = sorted(zip(LABELS.tolist(), map(bytes, PICTURES), strict=True))


def rows_of(pattern, augmentation=None):
    return EXAMPLES.rows_of(open_images([str(pattern)], "train"), "the data", augmentation)


def contents(rows):
    batch = next(rows.once(len(rows), range(len(rows))))
    return sorted(zip(batch["label"].tolist(), map(bytes, np.uint8(batch["image"])), strict=True))


def test_folders_as_people_keep_them(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mtf_lib"), "propagate", True)  # Commands turn it off.
    folder = write_folders(tmp_path / "my photos")
    (folder / "bee/summer").mkdir()
    (folder / "bee/01.png").rename(folder / "bee/summer/IMG 1.PNG")
    Image.open(folder / "ant/00.png").save(folder / "ant/00.Tiff")
    (folder / "ant/00.png").unlink()
    for name in "notes.txt", "Thumbs.db", ".DS_Store", "._03.png":
        (folder / "ant" / name).write_bytes(b"\0")
    assert contents(rows_of(folder)) == contents(rows_of(f"{folder}/")) == EXPECTED
    assert "Left out 1 file(s)" in caplog.text


@pytest.mark.parametrize(
    "arrays",
    [
        {"image": PICTURES, "label": LABELS},
        {"Images": PICTURES / 255, "Labels": np.array(NAMES)[LABELS]},
        {"x_train": np.int64(PICTURES), "y_train": LABELS[:, None], "x_test": PICTURES[:1]},
    ],
)
def test_arrays_under_their_usual_names(arrays, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    assert contents(rows_of(tmp_path / "a.npz")) == EXPECTED


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (PICTURES.transpose(0, 3, 1, 2), LABELS, r"has the shape \[12, 3, 8, 8\]"),
        (PICTURES - 128.0, LABELS, "must hold numbers from 0 to 255"),
        (PICTURES, np.eye(3)[LABELS], "one class's name or number for each of 12"),
        (PICTURES, LABELS + 1, "has the class 3, but the model has 3"),
        (PICTURES, LABELS.astype(object), "a.npz"),
    ],
)
def test_wrong_arrays_are_named(images, labels, message, tmp_path):
    with pytest.raises(UserError, match=message):
        rows_of(write_npz(tmp_path / "a.npz", images, labels))


def test_a_damaged_image_is_named(tmp_path):
    path = write_folders(tmp_path) / "bee/04.png"
    for content in path.read_bytes()[:120], b"<html>Not found</html>":
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"bee/04\.png"):
            contents(rows_of(tmp_path))


def test_an_image_is_read_as_a_viewer_shows_it():
    def seen(values, **options):
        Image.fromarray(values).save(file := io.BytesIO(), "PNG", **options)
        return np.asarray(decode_image(file.getvalue(), "it").convert("RGB"))

    exif, grey = Image.Exif(), PICTURES[0, ..., 0]
    exif[0x0112] = 6  # The camera was turned.
    assert np.array_equal(seen(PICTURES[0], exif=exif), np.rot90(PICTURES[0], -1))
    assert np.array_equal(seen(np.uint16(grey) * 257)[..., 1], grey)
    assert (seen(np.dstack([PICTURES[0], grey * 0])) == 255).all()


def test_a_data_set_from_tfds(tfds):
    class TinyPictures(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=NAMES)
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((n, {"image": PICTURES[n], "label": LABELS[n]}) for n in range(12))

    TinyPictures().download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    assert contents(rows_of("tfds:tiny_pictures")) == EXPECTED
    parts = [contents(rows_of(f"tfds:tiny_pictures@train[{x}]")) for x in (":5", "5:")]
    assert len(parts[0]) == 5 and sorted(parts[0] + parts[1]) == EXPECTED


def test_augmentation_depends_on_the_seed_and_the_epoch_but_not_on_the_host(tmp_path):
    rows = rows_of(write_npz(tmp_path / "a.npz"), Augmentation(flip=True, shift=1))

    def images(seed, start=0, own=range(12)):
        return next(rows.shuffled(12, own, seed, start))["image"]

    whole = images(0)
    assert np.array_equal(whole[6:], images(0, own=range(6, 12))[6:])
    assert len({frozenset(map(bytes, x)) for x in (whole, images(1), images(0, 12))}) == 3
    padded = np.pad(PICTURES, [(0, 0), (1, 1), (1, 1), (0, 0)])
    moved = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    plain, mirrored = ({bytes(y[:, ::way].copy()) for x in moved for y in x} for way in (1, -1))
    found = set(map(bytes, np.uint8(whole)))
    assert found <= plain | mirrored and found & plain and found & mirrored
    assert contents(rows) == EXPECTED


def test_folders_named_by_numbers_agree_with_numbered_arrays(tmp_path):
    folder, numbers = write_folders(tmp_path / "folders"), np.array([2, 9, 10])
    for name, number in zip(NAMES, numbers, strict=True):
        (folder / name).rename(folder / str(number))
    sources = folder, write_npz(tmp_path / "a.npz", labels=numbers[LABELS])
    sets = [open_images([str(source)], "train") for source in sources]
    example_format = ResNet(image_size=8, classes=class_names(sets[0])).example_format
    assert [contents(example_format.rows_of(x, "the data")) for x in sets] == [EXPECTED] * 2


def test_folders_whose_classes_are_in_doubt_are_refused(tmp_path):
    write_folders(tmp_path / "train")
    (write_folders(tmp_path / "Val") / "ant/00.png").rename(tmp_path / "Val/cover.png")
    with pytest.raises(UserError, match=r"cover\.png beside folders such as ant"):
        rows_of(tmp_path / "Val")
    (tmp_path / "Val/cover.png").unlink()
    with pytest.raises(UserError, match=r"\(Val, train\) look like splits"):
        rows_of(tmp_path)


def test_a_turned_photo_with_a_mistyped_tag_is_read():
    orientation = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (4, 2)).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert decode_image(file.getvalue(), "a.jpg").size == (2, 4)


def test_classes_that_are_named_by_numbers_are_not_shifted(tmp_path):
    for name in "234":
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "a.png")
    examples = ResNet(image_size=8, classes=["1", "2", "3"]).example_format
    with pytest.raises(UserError, match="classes that the model lacks"):
        examples.rows_of(open_images([str(tmp_path)], "train"), "the data", None)
