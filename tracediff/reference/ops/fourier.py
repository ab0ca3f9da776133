"""The short-time Fourier transform."""

from __future__ import annotations

import numpy as np

from tracediff.core.blocks import blocks
from tracediff.core.dtypes import Array
from tracediff.reference.element_types import numbered_type
from tracediff.reference.registry import Call, operator


@operator("STFT")
def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    """Exporters also write a real signal without its last axis of 1."""
    if signal.ndim == 2:
        signal = signal[..., None]
    if frame_length is not None:
        length = frame_length.item()
    else:
        length = signal.shape[1] if window is None else len(window)
    samples = signal[..., 0] if signal.shape[2] == 1 else signal[..., 0] + 1j * signal[..., 1]
    frames = np.lib.stride_tricks.sliding_window_view(samples, length, axis=1)
    frames = frames[:, :: frame_step.item()]
    weights = np.ones(length) if window is None else window.astype(np.float64)
    bins = length // 2 + 1 if onesided else length
    y = np.empty((*frames.shape[:2], bins, 2), signal.dtype)
    transform = np.fft.rfft if onesided and signal.shape[2] == 1 else np.fft.fft
    for block in blocks(frames.shape[:2], length):
        spectrum = transform(frames[block] * weights)[..., :bins]
        y[*block, :, 0], y[*block, :, 1] = spectrum.real, spectrum.imag
    return y


# The weights of cos(0 t), cos(1 t) and so on.
_WINDOWS = {
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),
    "HannWindow": (0.5, -0.5),
}


@operator(*_WINDOWS, until=28)
def cosine_window(size: Array, *, call: Call, periodic: int, output_datatype: int) -> Array:
    angles = 2 * np.pi * np.arange(size.item()) / (size.item() - (not periodic))
    terms = [weight * np.cos(k * angles) for k, weight in enumerate(_WINDOWS[call.op])]
    return np.sum(terms, axis=0).astype(numbered_type(output_datatype))
