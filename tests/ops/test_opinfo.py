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
    "bucketize",
    "histc",
    "searchsorted",
]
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
        for dtype in (torch.float32, torch.int64)
        if info.supports_dtype(dtype, "cpu")
        for sample in info.sample_inputs(
            "cpu", dtype, requires_grad=info.supports_autograd and dtype.is_floating_point
        )
    ]
    assert samples
    for sample in rng.sample(samples, min(LIMIT, len(samples))):
        row = as_row(info, sample)
        arrays = row.arrays()
        layouts = [(S(rng.randrange(array.ndim)) if array.ndim else B,) for array in arrays]
        found, context = run(row, arrays, placement, layouts), f"{sample.summary()} as {layouts}"
        assert_matches(found, reference(row, arrays), row.tolerance, context)
