"""The CPU's `erf` against the standard library's."""

import math

import numpy as np
import pytest

from distrt._backends.cpu.special import erf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate_to_the_dtype(dtype):
    x = np.concatenate([np.linspace(-7, 7, 40_001), np.geomspace(1e-30, 1, 5_000)]).astype(dtype)
    found = erf(x)
    assert found.dtype == dtype
    expected = [math.erf(value) for value in x.tolist()]
    np.testing.assert_allclose(found, expected, rtol=2 * np.finfo(dtype).eps)


def test_erf_of_special_values():
    with np.errstate(invalid="ignore"):
        found = erf(np.array([np.nan, np.inf, -np.inf, -0.0], np.float32))
    np.testing.assert_array_equal(found, [np.nan, 1, -1, 0])
    assert np.signbit(found[3])


def test_erf_takes_any_shape_and_memory_order():
    x = np.linspace(-2, 2, 24).reshape(4, 6)
    np.testing.assert_array_equal(erf(x.T[::2]), erf(x).T[::2])
    assert erf(x[:0]).shape == (0, 6)
    assert erf(np.float64(0.5)).shape == ()
