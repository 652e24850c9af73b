"""The emulator runs a right kernel rightly, and shows each kind of fault that is planted here."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from distrt._backends.cuda.arrays import scalar
from distrt._backends.cuda.compiler import generated
from tests.cuda.modes import HAS_GPU

pytestmark = pytest.mark.nvidia
emulated = pytest.mark.skipif(HAS_GPU, reason="a GPU does not report these faults")

SOURCE = """
#include "common.cuh"

__global__ void totals(const bf16* x, Scalar<float> scale, float* out, int* count) {
    const Pack<bf16, 2> pair = load_pack<2>(x + 2 * (blockIdx.x * blockDim.x + threadIdx.x));
    const float value = (to_float(pair[0]) + to_float(pair[1])) * scale.get();
    const float sum = block_sum(value), most = block_max(value);
    if (threadIdx.x == 37) out[2 * blockIdx.x] = sum, out[2 * blockIdx.x + 1] = most;
    atomicAdd(count, 1);
}

__global__ void __launch_bounds__(128) planted(float* x, int fault) {
    __shared__ float shared[64];
    const int thread = threadIdx.x;
    if (fault == 0) {
        if (thread == 0) shared[0] = x[64 + blockIdx.x];
        x[thread] = shared[0];
    }
    if (fault == 1 && thread < 40) __syncthreads();
    if (fault == 2) {
        if (thread % 2) __syncthreads();
        else __syncthreads();
    }
    if (fault == 3) x[thread] = load_pack<4>(x + 1)[thread % 4];
    if (fault == 4) x[thread] = x[thread + 3];
    if (fault == 5) x[thread - 1] = 0;
    if (fault == 6) shared[thread + 1] = 0;
    if (fault == 7 && thread < 16) x[thread] = warp_sum(x[thread]);
    if (fault == 8) x[thread] = 7 / (fault - 8);
    if (fault == 9) store_pack(x + 2, Pack<float, 4>{});
}
"""


@pytest.mark.parametrize("on_device", [None, np.float32, np.float64])
def test_reductions_atomics_and_scalars(cuda, on_device):
    x = np.random.default_rng(0).integers(-9, 9, (3, 96, 2))
    out, count = cuda.empty((3, 2), np.float32), cuda.zeros(1, np.int32)
    scale = scalar(0.5 if on_device is None else cuda.asarray(on_device(0.5)), np.float32)
    generated(SOURCE, "totals")(3, 96, cuda.asarray(x.astype(bfloat16)), scale, out, count)
    halves = x.sum(2) / 2
    np.testing.assert_array_equal(out.get(), np.stack([halves.sum(1), halves.max(1)], 1))
    assert count.item() == 3 * 96


@pytest.mark.parametrize("grid", [0, (4, 0)])
def test_an_empty_grid_is_not_launched(cuda, grid):
    count = cuda.zeros(1, np.int32)
    generated(SOURCE, "totals")(grid, 64, None, scalar(1, np.float32), None, count)
    assert count.item() == 0


def test_a_kernel_that_does_not_compile_names_its_switch(cuda):
    with pytest.raises(RuntimeError, match=r"(?s)broken could not.*DISTRT_CUDA_OFF=norms.*oops"):
        generated("__global__ void broken() { oops; }", "broken", "norms")(1, 1)


@emulated
def test_a_missing_barrier_gives_wrong_values(cuda):
    is_right = []
    for value in (1, 2):
        x = cuda.full(66, value, np.float32)
        generated(SOURCE, "planted")(1, 64, x, np.int32(0))
        is_right.append((x.get() == value).all())
    assert not all(is_right)


@emulated
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "divergent barrier"),
        (2, "divergent barrier"),
        (3, "misaligned"),
        (4, "out-of-bounds read"),
        (5, "out-of-bounds write"),
        (6, "out-of-bounds array index"),
        (7, "absent lane"),
        (8, "division by zero"),
        (9, "misaligned"),
    ],
)
def test_a_planted_fault_is_reported(cuda, fault, message):
    x = cuda.zeros(66, np.float32)
    with pytest.raises(RuntimeError, match=message):
        generated(SOURCE, "planted")(1, 64, x, np.int32(fault))


@emulated
def test_arguments_and_limits_are_checked(cuda):
    launcher, x, none = generated(SOURCE, "planted"), cuda.zeros(66, np.float32), np.int32(-1)
    launcher(1, 64, x, none)
    wrong = [(x,), (x, -1), (x, np.float32(1)), (x, x), (x.get(), none), (x.astype("f2"), none)]
    for arguments in wrong:
        with pytest.raises(TypeError, match="argument"):
            launcher(1, 64, *arguments)
    for grid, block in [((1, 65536), 64), (1, 1025), (1, 256), (1, (1, 1, 65))]:
        with pytest.raises(RuntimeError, match="exceeds"):
            launcher(grid, block, x, none)
    with pytest.raises(RuntimeError, match="out-of-bounds read"):
        launcher(1, 64, None, np.int32(4))


@emulated
def test_a_captured_launch_keeps_its_numbers_and_rereads_the_device(cuda):
    x, scale = cuda.ones((64, 2), bfloat16), cuda.ones((), np.float32)
    out, count = cuda.zeros(2, np.float32), cuda.zeros(1, np.int32)
    argument = scalar(scale, np.float32)
    cuda.cuda.Device().synchronize()
    with cuda.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        generated(SOURCE, "totals")(1, 64, x, argument, out, count)
        graph = stream.end_capture()
        argument.view(np.uint8).fill(0)
        scale.fill(3)
        graph.launch()
        graph.launch()
        assert (out.get().tolist(), count.item()) == ([384, 6], 128)
