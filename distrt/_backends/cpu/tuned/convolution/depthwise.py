"""Depthwise convolution (one filter per channel), vectorised along the channels."""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.convolution.geometry import Geometry, cached_pass, patches, phases
from distrt._backends.cpu.tuned.convolution.layouts import padded
from distrt._backends.cpu.tuned.gemm.memory import empty, offsets, swapped
from distrt._backends.cpu.tuned.intrinsics import LANES, load, store

#: How many independent sums are interleaved, to hide the latency of each addition.
_UNROLL = 4
#: The positions whose part of the weight's gradient is summed on its own, in the cache.
_POSITIONS = 64
#: The most partial sums of the weight's gradient. Their number does not depend on the threads, so
#: neither does the order of the additions.
_MOST_PARTS = 32


def suits(geometry: Geometry) -> bool:
    return geometry.groups == geometry.channels == geometry.features > 1


@loop
def _filter(
    start: int,
    stop: int,
    out: Array,
    targets: Array,
    x: Array,
    windows: Array,
    steps: Array,
    filters: Array,
    bias: Array,
) -> None:
    for i in range(start, stop, _UNROLL):
        # At the end, the last pixel is computed more than once.
        j, k, m = min(i + 1, stop - 1), min(i + 2, stop - 1), min(i + 3, stop - 1)
        at_i, at_j, at_k, at_m = windows[i], windows[j], windows[k], windows[m]
        for c in range(0, len(bias), LANES):
            count = len(bias) - c
            sum_i = sum_j = sum_k = sum_m = load(bias, c, count)
            for tap in range(len(steps)):
                factor, step = load(filters, (tap, c), count), steps[tap] + c
                sum_i += factor * load(x, at_i + step, count)
                sum_j += factor * load(x, at_j + step, count)
                sum_k += factor * load(x, at_k + step, count)
                sum_m += factor * load(x, at_m + step, count)
            store(out, targets[i] + c, count, sum_i)
            store(out, targets[j] + c, count, sum_j)
            store(out, targets[k] + c, count, sum_k)
            store(out, targets[m] + c, count, sum_m)


@loop
def _sum_products(
    start: int, stop: int, sums: Array, x: Array, windows: Array, steps: Array, grads: Array
) -> None:
    """Each of the `sums` covers an equal part of the positions."""
    parts, taps, channels = sums.shape
    for part in range(start, stop):
        end = len(windows) * (part + 1) // parts
        for first in range(len(windows) * part // parts, end, _POSITIONS):
            for c in range(0, channels, LANES):
                count = channels - c
                for i in range(0, taps, 3):
                    j, k = min(i + 1, taps - 1), min(i + 2, taps - 1)
                    at_i, at_j, at_k = steps[i] + c, steps[j] + c, steps[k] + c
                    sum_i = sum_j = sum_k = load(x, 0, 0)
                    for position in range(first, min(first + _POSITIONS, end)):
                        grad, window = load(grads, (position, c), count), windows[position]
                        sum_i += grad * load(x, window + at_i, count)
                        sum_j += grad * load(x, window + at_j, count)
                        sum_k += grad * load(x, window + at_k, count)
                    sum_i += load(sums, (part, i, c), count)
                    sum_j += load(sums, (part, j, c), count)
                    sum_k += load(sums, (part, k, c), count)
                    store(sums, (part, i, c), count, sum_i)
                    store(sums, (part, j, c), count, sum_j)
                    store(sums, (part, k, c), count, sum_k)


def _by_tap(weight: Array) -> Array:
    return swapped(weight.reshape(1, len(weight), -1))[0]


def _run_filter(
    out: Array,
    targets: Array,
    x: Array,
    windows: Array,
    steps: Array,
    filters: Array,
    bias: Array | None,
) -> None:
    channels = filters.shape[1]
    bias = np.zeros(channels, np.float32) if bias is None else bias
    work = len(targets) * channels * (1 + len(steps) // 4)
    arguments = out.ravel(), targets, x.ravel(), windows, steps, filters, bias
    parallel.run(_filter, len(targets), work, *arguments)


@cached_pass
def feature_map(geometry: Geometry) -> Kernel:
    shape, margins = geometry.map_shape, geometry.image_margins
    windows, taps = patches(geometry)
    targets = offsets((geometry.positions, geometry.channels))

    def compute(image: Array, weight: Array, bias: Array | None) -> Array:
        out = empty(*shape)
        _run_filter(out, targets, padded(image, margins), windows, taps, _by_tap(weight), bias)
        return out

    return compute


@cached_pass
def image(geometry: Geometry) -> Kernel:
    shape, margins, parts = geometry.image_shape, geometry.map_margins, list(phases(geometry))

    def compute(feature_map: Array, weight: Array, bias: Array | None) -> Array:
        feature_map, filters, out = padded(feature_map, margins), _by_tap(weight), empty(*shape)
        for pixels, windows, taps, shifts in parts:
            _run_filter(out, pixels, feature_map, windows, shifts, filters[taps], bias)
        return out

    return compute


@cached_pass
def weight(geometry: Geometry) -> Kernel:
    channels, margins = geometry.channels, geometry.image_margins
    windows, taps = patches(geometry)
    parts = min(-(-geometry.positions // _POSITIONS), _MOST_PARTS)
    work = geometry.positions * channels * (1 + len(taps) // 4)

    def compute(image: Array, feature_map: Array) -> Array:
        sums = np.zeros((parts, len(taps), channels), np.float32)
        image, grads = padded(image, margins).ravel(), feature_map.reshape(-1, channels)
        parallel.run(_sum_products, parts, work, sums, image, windows, taps, grads)
        return sums.sum(0).T.copy()

    return compute
