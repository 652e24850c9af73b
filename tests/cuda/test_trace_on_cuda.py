"""Tracing transfers between GPUs."""

from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._core.distributed import buckets
from tests.layouts import B, P, S, everywhere, make, only_on


@pytest.mark.mpi
@only_on(2)
def test_transfers_are_traced_in_front_and_in_the_background(cuda):
    gpus, values = everywhere("cuda"), np.ones((4, 4), np.float32)
    weight = make(values, B, gpus, requires_grad=True)
    with mock.patch.object(buckets, "BUCKET_BYTES", 1), flow.debug.trace() as t:
        make(values, P, gpus).relu()
        (make(values, S(0), gpus) @ weight).sum().backward()
    found = [(event.op, event.device, event.nbytes, event.in_background) for event in t.events]
    assert found == [("relu", "cuda", 64, False), ("backward", "cuda", 64, True)]
    assert t.events[1].blocked < t.events[1].duration
    np.testing.assert_array_equal(weight.grad.numpy(), 4 * values)
