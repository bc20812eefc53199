"""scikit-learn's 1,797 digits of 8x8 pixels, and the classical methods to compare models with."""

import functools
import math
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegressionCV

LEVELS = 17
TRAINING = 1400


@functools.cache
def split(name: str) -> dict[str, np.ndarray]:
    """'train' or 'held_out', of a fixed shuffle. Values are from 0 to 255."""
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.images))
    chosen = order[:TRAINING] if name == "train" else order[TRAINING:]
    images = np.rint(digits.images[chosen] * 255 / (LEVELS - 1)).astype(np.uint8)
    return {"image": images, "label": digits.target[chosen]}


def write(name: str, folder: Path, with_sources: bool = False) -> Path:
    """A split as an `.npz`. A source is its image, mirrored along the diagonal."""
    arrays = split(name)
    sources = {"source": arrays["image"].transpose(0, 2, 1)} if with_sources else {}
    np.savez(folder / f"{name}.npz", **arrays, **sources)
    return folder / f"{name}.npz"


def _flat() -> tuple[np.ndarray, np.ndarray]:
    train, held_out = (
        split(x)["image"].reshape(-1, 64).astype(float) for x in ("train", "held_out")
    )
    return train, held_out


def _error(reconstructions: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(np.clip(reconstructions, 0, 255) - _flat()[1])))


def classifier() -> LogisticRegressionCV:
    """Logistic regression on values from 0 to 1, with the penalty that cross-validation chooses."""
    return LogisticRegressionCV(max_iter=2000).fit(_flat()[0] / 255, split("train")["label"])


def logistic_regression() -> float:
    """Its accuracy."""
    return classifier().score(_flat()[1] / 255, split("held_out")["label"])


def mean_image() -> float:
    """The root mean squared error of giving that."""
    return _error(_flat()[0].mean(0))


def pca(size: int) -> float:
    """The root mean squared error of that many components."""
    train, held_out = _flat()
    model = PCA(size).fit(train)
    return _error(model.inverse_transform(model.transform(held_out)))


def signs_of_pca(bits: int) -> float:
    """The same for only the components' signs, through the best linear decoder."""
    train, held_out = _flat()
    model = PCA(bits).fit(train)
    decoder = LinearRegression().fit(np.sign(model.transform(train)), train)
    return _error(decoder.predict(np.sign(model.transform(held_out))))


def gaussian() -> float:
    """The bits a value of a Gaussian with full covariance, under noise that is one level wide."""
    draw = np.random.default_rng(0)
    train, held_out = (np.tile(np.rint(x * (LEVELS - 1) / 255), (10, 1)) for x in _flat())
    train, held_out = (x + draw.random(x.shape) for x in (train, held_out))
    density = stats.multivariate_normal(train.mean(0), np.cov(train.T))
    return -density.logpdf(held_out).mean() / 64 / math.log(2)


def histograms() -> float:
    """The bits a value of counting each pixel's levels by themselves."""
    train, held_out = (np.rint(x * (LEVELS - 1) / 255).astype(int) for x in _flat())
    counts = np.eye(LEVELS)[train].sum(0) + 0.5
    return -np.log2(counts / counts.sum(-1, keepdims=True))[range(64), held_out].mean()
