"""Ops against PyTorch on PyTorch's own samples (OpInfo): values, dtypes and gradients.

Every tensor of a sample is split. Each op gets a seeded choice of its samples, or as many as
DISTRT_TEST_SAMPLES says. To add an op, add its name below.
"""

import functools
import operator
import os
import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.layouts import WORLD, B, S, only_on, placements
from tests.ops.compare import assert_matches, reference, run
from tests.ops.row import Row

#: The `full_name` of each OpInfo: the function's path, and then its variant if it has one.
NAMES = [
    "as_strided",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block_diag",
    "bucketize",
    "cross",
    "cummax",
    "cummin",
    "histc",
    "index_reduce.amax",
    "index_reduce.amin",
    "index_reduce.mean",
    "index_reduce.prod",
    "kthvalue",
    "linalg.cross",
    "linalg.cholesky",
    "linalg.inv",
    "linalg.solve",
    "linalg.solve_triangular",
    "logcumsumexp",
    "nn.functional.adaptive_avg_pool3d",
    "nn.functional.adaptive_max_pool3d",
    "nn.functional.avg_pool3d",
    "nn.functional.conv3d",
    "nn.functional.conv_transpose3d",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
    "nn.functional.grid_sample",
    "nn.functional.interpolate.bicubic",
    "nn.functional.interpolate.bilinear",
    "nn.functional.local_response_norm",
    "nn.functional.max_pool3d",
    "nn.functional.unfold",
    "scalar_tensor",
    "scatter_reduce.amax",
    "scatter_reduce.amin",
    "scatter_reduce.mean",
    "scatter_reduce.prod",
    "scatter_reduce.sum",
    "searchsorted",
    "sinc",
    "split_with_sizes",
    "unique_consecutive",
    "unravel_index",
]
#: These samples have the weight first, and the function has it second.
WEIGHT_FIRST = {"nn.functional.embedding", "nn.functional.embedding_bag"}
#: The dtypes, and whether they require grad. Some samples exist only without a gradient.
KINDS = (torch.float32, True), (torch.float32, False), (torch.int64, False)
#: Which of equal integers `kthvalue` picks is unspecified. `logcumsumexp` has samples of 10,000,
#: at which float32 leaves its gradient three digits.
FLOAT64_ONLY = {"kthvalue", "logcumsumexp"}
LIMIT = int(os.environ.get("DISTRT_TEST_SAMPLES", 6))


@functools.cache
def op_infos():
    # This import takes seconds, so only a run that includes these tests pays for it.
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def as_row(info, sample):
    """The sample as a row of the op table, whose inputs are the tensors among its arguments."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(m, *inputs):
        remaining = iter(inputs)

        def translated(leaf):
            if isinstance(leaf, torch.dtype):
                return getattr(m, str(leaf).removeprefix("torch."))
            return next(remaining) if isinstance(leaf, torch.Tensor) else leaf

        args, kwargs = tree_unflatten(map(translated, leaves), structure)
        if info.name in WEIGHT_FIRST:
            args = args[1], args[0], *args[2:]
        return operator.attrgetter(info.name)(m)(*args, **kwargs)

    arrays = [tensor.detach().numpy() for tensor in tensors]
    constant = [index for index, tensor in enumerate(tensors) if not tensor.requires_grad]
    return Row(info.full_name, function, *arrays, constant=constant, tolerance=1e-4)


@only_on(2, 3)
@pytest.mark.mpi
@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    info, rng, placement = op_infos()[name], random.Random(f"{name} {WORLD}"), placements()[-1]
    samples = [
        sample
        for dtype, requires_grad in ([(torch.float64, True)] if name in FLOAT64_ONLY else KINDS)
        if info.supports_dtype(dtype, "cpu") and (info.supports_autograd or not requires_grad)
        for sample in info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
    ]
    assert samples
    for sample in rng.sample(samples, min(LIMIT, len(samples))):
        row = as_row(info, sample)
        arrays = row.arrays()
        layouts = [(S(rng.randrange(array.ndim)) if array.ndim else B,) for array in arrays]
        found, context = run(row, arrays, placement, layouts), f"{sample.summary()} as {layouts}"
        assert_matches(found, reference(row, arrays), row.tolerance, context)
