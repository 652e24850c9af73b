"""The CPU's generated kernels: the accuracy of their functions, and their cache on disk."""

import math

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu.tuned import MIN_ELEMENTS
from tests.backends.tuned import compared
from tests.jobs import run_job

SPECIAL = [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e-45, -1e-45, 88.7, 88.8, -87.4, -103.9, 3e38]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_functions_are_good_to_the_last_places(name):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(2**32, size=2 * MIN_ELEMENTS, dtype=np.uint32).view(np.float32)
    usual = [scale * rng.standard_normal(MIN_ELEMENTS) for scale in (0.3, 3, 50, 1e5)]
    with np.errstate(all="ignore"):
        x = np.concatenate([SPECIAL, any_bits, *usual]).astype(np.float32)
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype("f8"))
        rounded = exact.astype(np.float32)
    found = getattr(flow.tensor(x), name)().numpy()
    is_regular = np.isfinite(rounded) & (exact != 0)
    np.testing.assert_array_equal(found[~is_regular], rounded[~is_regular])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(found[is_regular] - exact[is_regular])
    assert (errors / np.spacing(np.abs(rounded[is_regular]))).max() < 4


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_single_ops_give_their_formulas_values_in_any_memory_order(dtype):
    flow.manual_seed(0)
    x, y = flow.randn(2, 5, 37).to(dtype), flow.randn(5, 1).to(dtype)
    with compared() as names:
        flow.where(x > y, x.sigmoid(), y).add(x, alpha=3).clamp(-1, 1).sum(-1)
        x.mean((0, 1)), x.amax(-1)
    assert {"where", "sigmoid", "add", "sum"} <= names


def test_a_long_sum_keeps_its_digits():
    x = np.random.default_rng(0).uniform(1, 2, (300, MIN_ELEMENTS)).astype(np.float32)
    for dim in 0, 1:
        np.testing.assert_allclose(flow.tensor(x).sum(dim).numpy(), x.sum(dim, "f8"), rtol=2e-7)


SINE = """
    import distrt as flow
    from unittest import mock
    from distrt._backends.cpu.generated import emitter

    emitter.module_for = emit = mock.Mock(wraps=emitter.module_for)
    for size in 20000, 30001:
        assert (flow.ones(size).sin() - 0.84147098).abs().max() < 1e-6
    print(emit.call_count)
"""


def compilations(folder):
    job = run_job(SINE, 1, launcher="python", env={"NUMBA_CACHE_DIR": str(folder)})
    assert job.returncode == 0, job.output
    return int(job.stdout)


def test_a_kernel_is_compiled_once_for_all_sizes_and_again_if_its_file_is_damaged(tmp_path):
    assert (compilations(tmp_path), compilations(tmp_path)) == (1, 0)
    (file,) = (tmp_path / "distrt-kernels").iterdir()
    content = file.read_bytes()
    file.write_bytes(content[:-100])
    assert compilations(tmp_path) == 1
    assert file.read_bytes() == content


def test_kernels_run_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "distrt-kernels").write_text("A file in the folder's place")
    assert compilations(tmp_path) == 1
