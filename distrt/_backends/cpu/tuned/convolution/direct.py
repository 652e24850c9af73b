"""Any convolution as an implicit GEMM: products on patches that are read in place."""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned.convolution.geometry import Geometry, cached_pass, patches, phases
from distrt._backends.cpu.tuned.convolution.layouts import padded
from distrt._backends.cpu.tuned.gemm.memory import empty, offsets, swapped
from distrt._backends.cpu.tuned.gemm.products import Left, Out, Product, Right


def _runs(starts: Array, length: int, stride: int = 1) -> Array:
    return np.add.outer(starts, offsets((length, stride))).ravel()


def _taps_first(weight: Array) -> Array:
    """(features, taps, channels), which makes a tap's channels adjacent as a pixel's are."""
    return swapped(weight.reshape(*weight.shape[:2], -1))


@cached_pass
def feature_map(geometry: Geometry) -> Kernel:
    features, channels = geometry.group_shape
    terms = channels * geometry.taps
    shape, margins = geometry.map_shape, geometry.image_margins
    windows, taps = patches(geometry)
    steps = _runs(taps, channels)
    # Going through each pixel's channels in turn is faster, if that pays for reordering the weight.
    reorders = geometry.positions > 4 * features
    if not reorders:
        steps = steps.reshape(-1, channels).T.ravel()
    product = Product(
        Out(offsets((geometry.positions, geometry.features)), features),
        Left(windows, steps, channels),
        Right(offsets((terms, 1)), terms, features * terms),
        geometry.groups,
    )

    def compute(image: Array, weight: Array, bias: Array | None) -> Array:
        out = empty(*shape)
        product(out, padded(image, margins), _taps_first(weight) if reorders else weight, bias)
        return out

    return compute


@cached_pass
def image(geometry: Geometry) -> Kernel:
    features, channels = geometry.group_shape
    filter_size = channels * geometry.taps
    shape, margins = geometry.image_shape, geometry.map_margins
    products = [
        Product(
            Out(phase.pixels, channels),
            Left(phase.windows, _runs(phase.shifts, features), features),
            Right(_runs(phase.taps * channels, features, filter_size), 1, features * filter_size),
            geometry.groups,
        )
        for phase in phases(geometry)
    ]

    def compute(feature_map: Array, weight: Array, bias: Array | None) -> Array:
        feature_map, weight, out = padded(feature_map, margins), _taps_first(weight), empty(*shape)
        for product in products:
            product(out, feature_map, weight, bias)
        return out

    return compute


@cached_pass
def weight(geometry: Geometry) -> Kernel:
    if geometry.taps == geometry.groups == 1:
        return _pointwise_weight(geometry)
    # A filter's elements are not adjacent in the image, so the vectors run along the features.
    features, channels = geometry.group_shape
    width, margins = geometry.features, geometry.image_margins
    windows, taps = patches(geometry)
    product = Product(
        Out(offsets((len(taps), width), (channels, len(taps) * width)), features),
        Left(_runs(taps, channels), windows, channels),
        Right(offsets((geometry.positions, width)), 1, features),
        geometry.groups,
    )

    def compute(image: Array, feature_map: Array) -> Array:
        out = empty(1, channels * len(taps), width)
        product(out, padded(image, margins), feature_map)
        return swapped(out)

    return compute


def _pointwise_weight(geometry: Geometry) -> Kernel:
    features, channels, margins = geometry.features, geometry.channels, geometry.image_margins
    windows, _ = patches(geometry)
    product = Product(
        Out(offsets((features, channels)), channels),
        Left(offsets((features, 1)), offsets((geometry.positions, features)), 0),
        Right(windows, 1, 0),
        groups=1,
    )

    def compute(image: Array, feature_map: Array) -> Array:
        out = empty(features, channels)
        product(out, feature_map, padded(image, margins))
        return out

    return compute
