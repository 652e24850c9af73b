"""A sketch does not depend on the layout, and measures differences."""

import numpy as np
import pytest

from distrt._layout.boxes import whole_box
from distrt._verification.sketches import combined, sketch


def of_whole(array):
    return sketch(array, whole_box(array.shape))


@pytest.mark.parametrize("shape", [(7,), (5, 1, 3), (3, 9000), (600, 700), (0, 4)])
def test_the_sketches_of_uneven_and_empty_shards_add_up_to_the_wholes(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    box = whole_box(shape)
    for dim, size in enumerate(shape):
        pieces = range(size // 3), range(size // 3, size // 3), range(size // 3, size)
        parts = [sketch(x.take(p, dim), (*box[:dim], p, *box[dim + 1 :])) for p in pieces]
        assert combined(parts).distance(of_whole(x)) <= 1e-13 * np.linalg.norm(x)
        assert combined(parts).norm == pytest.approx(np.linalg.norm(x), rel=1e-5)


def test_the_sketches_of_addends_add_up_to_their_sums_in_any_memory_order():
    a, b = np.random.default_rng(0).integers(-9, 9, size=(2, 6, 5))
    assert combined([of_whole(a), of_whole(np.asfortranarray(b))]).distance(of_whole(a + b)) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1.01,
        lambda x: x + 0.01,
        lambda x: np.roll(x, 1, 0),
        lambda x: x.swapaxes(0, 1),
        lambda x: np.where(x == x.max(), 0, x),
    ],
)
def test_the_distance_is_about_the_norm_of_the_difference(change):
    x = np.random.default_rng(0).normal(size=(40, 40, 200))
    ratio = of_whole(x).distance(of_whole(change(x))) / np.linalg.norm(x - change(x))
    assert 0.3 < ratio < 3


def test_elements_that_are_not_finite_are_counted_and_hide_no_others():
    found = of_whole(np.array([3, np.nan, -np.inf, 4]))
    assert (found.non_finite, found.norm) == (2, 5)
    assert found.distance(of_whole(np.array([3, np.nan, -np.inf, 5]))) == 1
