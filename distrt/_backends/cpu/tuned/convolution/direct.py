"""Any convolution as matrix products on its patches, which are never copied out of the image."""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.convolution.geometry import Geometry, patches, phases
from distrt._backends.cpu.tuned.convolution.memory import empty, offsets, swapped
from distrt._backends.cpu.tuned.convolution.products import Left, Out, Right, product


def _taps_first(weight: Array) -> Array:
    """(features, taps, channels), so that a sum goes through each pixel's channels in turn."""
    return swapped(weight.reshape(*weight.shape[:2], -1))


def feature_map(geometry: Geometry, image: Array, weight: Array, bias: Array | None) -> Array:
    features, channels = geometry.features // geometry.groups, weight.shape[1]
    terms = channels * geometry.taps
    memory, windows, taps = patches(geometry, image)
    out = empty(*geometry.map_shape)
    product(
        Out(out, offsets((geometry.positions, geometry.features)), features),
        Left(memory, windows, offsets(*taps, (channels, 1)), channels),
        Right(_taps_first(weight), offsets((terms, 1)), terms, features * terms),
        geometry.groups,
        bias,
    )
    return out


def image(geometry: Geometry, feature_map: Array, weight: Array, bias: Array | None) -> Array:
    features, channels = geometry.features // geometry.groups, weight.shape[1]
    filter_size = channels * geometry.taps
    weight = _taps_first(weight)
    out = empty(*geometry.image_shape)
    for phase in phases(geometry, out, feature_map):
        map_steps = np.add.outer(phase.shifts, offsets((features, 1))).ravel()
        weight_steps = np.add.outer(phase.taps * channels, offsets((features, filter_size))).ravel()
        product(
            Out(phase.image, phase.pixels, channels),
            Left(phase.features, phase.windows, map_steps, features),
            Right(weight, weight_steps, 1, features * filter_size),
            geometry.groups,
            bias,
        )
    return out


def weight(geometry: Geometry, image: Array, feature_map: Array) -> Array:
    groups, all_features = geometry.groups, geometry.features
    features, channels = all_features // groups, geometry.channels // groups
    memory, windows, taps = patches(geometry, image)
    positions = offsets((geometry.positions, all_features))
    if geometry.taps == 1 and groups == 1:
        out = empty(features, channels)
        product(
            Out(out, offsets((features, channels)), channels),
            Left(feature_map, offsets((features, 1)), positions, 0),
            Right(memory, windows, 1, 0),
            groups,
        )
        return out
    # A filter's elements are not adjacent in the image, so the vectors run along the features.
    out = empty(1, channels * geometry.taps, all_features)
    rows = offsets((geometry.taps, all_features), (channels, geometry.taps * all_features))
    product(
        Out(out, rows, features),
        Left(memory, offsets(*taps, (channels, 1)), windows, channels),
        Right(feature_map, positions, 1, features),
        groups,
    )
    return swapped(out)
