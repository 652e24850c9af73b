import copy
import pickle

import numpy as np
import pytest

import distrt as flow
from distrt._layout import dtypes
from tests.layouts import RANK, WORLD, B, S, make, placements, sbps, transfers

pytestmark = pytest.mark.mpi

ARRAY = np.arange(15, dtype=np.float32).reshape(5, 3)


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


class Tagged(flow.Tensor):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip])
def test_a_copy_keeps_the_layout_and_is_independent(duplicate):
    for placement in placements():
        for sbp in sbps(2, placement):
            x = make(ARRAY, sbp, placement, requires_grad=True)
            x.note = ["kept"]
            with transfers() as moved:
                y = duplicate(x)
            x.data.mul_(0)
            assert not moved
            assert (y.placement, y.sbp, y.requires_grad, y.note) == (placement, sbp, True, ["kept"])
            assert y.note is not x.note
            assert y.tolist() == ARRAY.tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_a_local_copy_keeps_its_dtype_and_can_be_written(duplicate, dtype):
    y = duplicate(flow.ones(1, 3, dtype=dtype).expand(2, 3))
    y[0, 0] = 0
    assert (y.dtype, y.is_local, y.tolist()) == (dtype, True, [[0, 1, 1], [1, 1, 1]])


def test_deepcopy_keeps_class_gradient_and_ties_on_one_rank_alone():
    x, tagged = make(ARRAY, S(0), requires_grad=True), Tagged([1.0])
    (x * x).sum().backward()
    if RANK == 0:
        first, second, grad, other = copy.deepcopy([x, x, x.grad, tagged])
        assert first is second and first.grad is grad and grad is not x.grad
        assert grad.to_local().tolist() == x.grad.to_local().tolist()
        assert type(other) is Tagged
    assert x.grad.tolist() == (2 * ARRAY).tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip])
def test_a_tensor_with_history_is_refused(duplicate):
    with pytest.raises(RuntimeError, match="only leaf tensors"):
        duplicate(make(ARRAY, B, requires_grad=True) * 2)


@pytest.mark.skipif(WORLD == 1, reason="needs another rank's shard")
def test_another_ranks_pickle_is_refused():
    from mpi4py import MPI

    pickles = MPI.COMM_WORLD.allgather(pickle.dumps(make(ARRAY, S(0))))
    with pytest.raises(RuntimeError, match=r"does not belong on rank.*flow\.save"):
        pickle.loads(pickles[RANK - 1])
