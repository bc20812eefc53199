"""Turning sound into the frames that a model reads, a hundred for each second."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtf_lib.data.sound.recordings import SAMPLE_RATE

HOP = 160
_WINDOW = 400
_HANN = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(_WINDOW) / _WINDOW)
_NYQUIST = SAMPLE_RATE / 2
_PRE_EMPHASIS = 0.97
_SLOPE = np.array([2.0, 1, 0, -1, -2])


def _magnitudes(samples: np.ndarray, fft_size: int) -> np.ndarray:
    """The spectrum of each whole window, [frames, fft_size / 2 + 1]."""
    windows = sliding_window_view(samples, _WINDOW)[::HOP]
    return np.abs(np.fft.rfft(windows * _HANN, fft_size))


def _triangles(places: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """[places, bands]: each band rises from one corner to 1 at the next, and falls to the third."""
    bands = [np.interp(places, corners[n : n + 3], [0, 1, 0]) for n in range(len(corners) - 2)]
    return np.stack(bands, axis=1)


@functools.cache
def _htk_bands(count: int) -> np.ndarray:
    """Triangles on HTK's mel scale, from 20 Hz up, for an FFT of 512."""

    def mels(hertz: np.ndarray) -> np.ndarray:
        return 1127 * np.log1p(hertz / 700)

    low, high = mels(np.array([20, _NYQUIST]))
    return _triangles(mels(np.linspace(0, _NYQUIST, 257)), np.linspace(low, high, count + 2))


@functools.cache
def _slaney_bands(count: int) -> np.ndarray:
    """Triangles of unit area on Slaney's mel scale, which is linear up to 15 mels at 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_NYQUIST / 1000) / step, count + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    triangles = _triangles(np.linspace(0, _NYQUIST, _WINDOW // 2 + 1), corners)
    return triangles * 2 / (corners[2:] - corners[:-2])


@dataclass(frozen=True)
class Spectrum(ABC):
    """Gives up to `max_frames` frames of `bands` by `orders` numbers."""

    orders: ClassVar[int] = 1

    max_frames: int
    bands: int

    @property
    def max_samples(self) -> int:
        """The longest sound that fits."""
        return self.max_frames * HOP

    @abstractmethod
    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """The frames of some sound that fits, [frames, bands, orders]."""


@dataclass(frozen=True)
class FilterBanks(Spectrum):
    """Tensor2Tensor's: log magnitudes with their first two differences, standardized over time."""

    orders = 3

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        emphasized = np.float64(samples[1:]) - _PRE_EMPHASIS * samples[:-1]
        filled = np.pad(emphasized, (0, max(_WINDOW - len(emphasized), 0)))
        logs = np.log(np.maximum(_magnitudes(filled, 512) @ _htk_bands(self.bands), 1e-3))
        taps = np.stack([np.pad([1.0], 4), np.pad(_SLOPE, 2), np.convolve(_SLOPE, _SLOPE)], axis=1)
        around = sliding_window_view(np.pad(logs, [(4, 4), (0, 0)]), len(taps), axis=0)
        frames = around @ (taps / np.linalg.norm(taps, axis=0))
        return (frames - frames.mean(axis=0)) / np.sqrt(frames.var(axis=0) + 1e-9)


@dataclass(frozen=True)
class LogMel(Spectrum):
    """Whisper's: the log power, within 80 dB of its peak, of sound that silence has filled up."""

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        filled = np.pad(samples, (0, self.max_samples - len(samples)))
        power = np.square(_magnitudes(np.pad(filled, _WINDOW // 2, "reflect"), _WINDOW))
        logs = np.log10(np.maximum(power[:-1] @ _slaney_bands(self.bands), 1e-10))
        return (np.maximum(logs, logs.max() - 8) / 4 + 1)[..., np.newaxis]
