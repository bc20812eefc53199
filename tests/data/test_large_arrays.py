"""Arrays that stay on disk, and images that come with sources."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from mtf_lib import UserError, parts
from mtf_lib.data import npz_files
from mtf_lib.data.arrays import npz_rows
from mtf_lib.data.features import Feature
from mtf_lib.data.images.sources import open_images
from mtf_lib.system import cache
from tests.images import PICTURES

DUAL = parts.Autoencoder(
    image_size=8, halvings=1, bottleneck=parts.SignBottleneck(2), shared_latents=1
).example_format


def of_arrays(paths):
    return npz_rows(paths, [Feature("image", (("rows", 64), ("columns", 64)))])


def of_images(paths):
    model = parts.GAN(image_size=64, colors=1)
    return model.example_format.rows_of(open_images(paths, "train"), "data")


@pytest.mark.parametrize("read", [of_arrays, of_images])
def test_a_large_array_gives_the_same_rows_and_is_never_held(read, tmp_path, monkeypatch):
    values = np.resize(np.arange(251.0), (600, 64, 64))
    np.savez(tmp_path / "a.npz", image=values)
    np.savez_compressed(tmp_path / "b.npz", image=np.asfortranarray(values[:70]))
    paths = [f"{tmp_path}/*.npz"]
    held = read(paths)
    monkeypatch.setattr(npz_files, "MOST_BYTES_IN_MEMORY", 2**16)
    monkeypatch.setattr(npz_files, "_CHUNK_VALUES", 2**14)
    monkeypatch.setattr(cache, "_MOST_CHECKED_BYTES", 2**16)
    tracemalloc.start()
    mapped = read(paths)
    parts_of_mapped = mapped.holding_out(0.2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 10
    for found, expected in zip(parts_of_mapped, held.holding_out(0.2), strict=True):
        assert found.fingerprint == expected.fingerprint
        batches = (next(x.shuffled(8, range(8), 0, 0))["image"] for x in (found, expected))
        np.testing.assert_array_equal(*batches)
    (last,) = mapped.examples(669)
    np.testing.assert_array_equal(last["image"].squeeze(), values[69])


def test_a_value_that_a_large_array_cannot_give_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_files, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(npz_files, "_ALWAYS_IN_MEMORY", 0)
    values = np.zeros((300, 64, 64))
    values[-1, 0, 0] = 0.5
    np.savez(tmp_path / "a.npz", image=values)
    with pytest.raises(UserError, match="that int32 cannot hold"):
        of_arrays([f"{tmp_path}/a.npz"])
    np.savez(tmp_path / "a.npz", image=np.array([{}]))
    with pytest.raises(UserError, match="Cannot read"):
        of_arrays([f"{tmp_path}/a.npz"])


def test_images_pair_with_the_sources_of_their_names(tmp_path):
    for side, suffix, pictures in ("from", "BMP", 255 - PICTURES), ("to", "png", PICTURES):
        (tmp_path / side / "some").mkdir(parents=True)
        for name, picture in zip(["a", "a.b", "some/a"], pictures, strict=False):
            Image.fromarray(picture).save(tmp_path / side / f"{name}.{suffix}")
    patterns = [f"aligned:{tmp_path}/from,{tmp_path}/to"]
    batch = next(DUAL.rows_of(open_images(patterns, "train"), "data").once(3, range(3)))
    np.testing.assert_array_equal(batch["source"], 255 - batch["image"])
    with pytest.raises(UserError, match="would change an image, but not its source"):
        DUAL.rows_of(open_images(patterns, "train"), "data", parts.Augmentation(flip=True))
    (tmp_path / "to/a.png").unlink()
    with pytest.raises(UserError, match=r"1 image\(s\) have none .* such as .*from/a.BMP"):
        open_images(patterns, "train")


def test_many_small_files_share_the_room_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_files, "MOST_BYTES_IN_MEMORY", 5 * 2**20)
    np.savez(tmp_path / "a.npz", x=np.zeros(2**18))
    reader = npz_files.NpzReader()
    are_mapped = [isinstance(reader.read(f"{tmp_path}/a.npz", "x"), np.memmap) for _ in range(4)]
    assert are_mapped == [False, False, True, True]


def test_sources_count_only_for_a_model_that_reads_them(tmp_path):
    def fingerprint(examples, source):
        np.savez(tmp_path / "a.npz", image=PICTURES, source=source)
        return examples.rows_of(open_images([f"{tmp_path}/a.npz"], "train"), "data").fingerprint

    plain = parts.GAN(image_size=8).example_format
    assert fingerprint(plain, np.array([{}])) == fingerprint(plain, PICTURES)
    assert fingerprint(DUAL, PICTURES) != fingerprint(DUAL, 255 - PICTURES)
