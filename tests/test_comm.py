import numpy as np
import pytest

import distrt as flow
from distrt import comm

pytestmark = pytest.mark.mpi

RANK, SIZE = flow.env.get_rank(), flow.env.get_world_size()
RANKS, LAST = range(SIZE), SIZE - 1


def value(rank):
    return np.arange(6.0).reshape(2, 3) + rank


TOTAL = sum(map(value, RANKS))


@pytest.fixture(params=["float32", "bfloat16", "int64", "transposed"])
def make(request):
    """Makes a local tensor from a matrix."""
    if request.param == "transposed":
        return lambda array: flow.permute(flow.tensor(array.T.copy()), 1, 0)
    return lambda array: flow.tensor(array, dtype=getattr(flow, request.param))


def holds(tensors, arrays):
    return [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]


def test_all_reduce_reduce_and_broadcast(make):
    tensors = [make(value(RANK)) for _ in range(3)]
    comm.all_reduce(tensors[0])
    comm.reduce(tensors[1], LAST)
    comm.broadcast(tensors[2], LAST)
    comm.barrier()
    assert holds(tensors, [TOTAL, TOTAL if RANK == LAST else value(RANK), value(LAST)])


def test_all_gather_of_uneven_shapes(make):
    pieces = [make(np.zeros((rank, 2))) for rank in RANKS]
    comm.all_gather(pieces, make(np.full((RANK, 2), RANK + 1.0)))
    assert holds(pieces, [np.full((rank, 2), rank + 1) for rank in RANKS])


def test_gather_then_scatter(make):
    pieces = [make(value(9)) for _ in RANKS] if RANK == LAST else None
    comm.gather(make(value(RANK)), pieces, dst=LAST)
    assert pieces is None or holds(pieces, map(value, RANKS))
    out = make(value(9))
    comm.scatter(out, pieces and pieces[::-1], src=LAST)
    assert holds([out], [value(LAST - RANK)])


def test_reduce_scatter(make):
    outs = [make(value(9)), make(value(9))]
    parts = [value(RANK) + rank for rank in RANKS]
    comm.reduce_scatter(outs[0], list(map(make, parts)))
    comm.reduce_scatter_tensor(outs[1], make(np.concatenate(parts)))
    assert holds(outs, [TOTAL + SIZE * RANK] * 2)


def test_all_gather_into_tensor(make):
    out = make(np.zeros((2 * SIZE, 3)))
    comm.all_gather_into_tensor(out, make(value(RANK)))
    assert holds([out], [np.concatenate([value(rank) for rank in RANKS])])


def test_all_to_all_in_place(make):
    tensors = [make(value(10 * RANK + rank)) for rank in RANKS]
    comm.all_to_all(tensors, tensors)
    assert holds(tensors, [value(10 * rank + RANK) for rank in RANKS])


def test_a_scalar():
    x, stacked = flow.tensor(RANK + 1.0), flow.zeros(SIZE)
    comm.all_gather_into_tensor(stacked, x)
    comm.all_reduce(x)
    assert stacked.tolist() == [rank + 1 for rank in RANKS]
    assert x.item() == sum(stacked.tolist())


def test_autograd_notices_an_overwritten_tensor():
    weight, x = flow.ones(2, requires_grad=True), flow.ones(2)
    loss = (weight * x).sum()
    comm.all_reduce(x)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        loss.backward()


@pytest.mark.mpi(min_size=2)
def test_send_and_recv(make):
    sent = make(value(1))
    if RANK == 1:
        comm.send(sent, 0)
        comm.send(sent, 0, send_meta=False)
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"expected shape \(6,\), but rank 1 sent \(2, 3\)"):
            comm.recv(1, shape=(6,))
        first, out = comm.recv(1), make(value(9))
        with pytest.raises(ValueError, match="send_meta=False"):
            comm.recv(1)
        assert comm.recv(1, out=out) is out
        assert first.dtype == sent.dtype
        assert holds([first, out], [value(1)] * 2)


@pytest.mark.mpi(min_size=2)
def test_calls_that_differ_between_ranks_raise_on_all():
    odd = int(RANK == LAST)
    for call in (
        lambda: comm.all_reduce(flow.ones(2 + odd)),
        lambda: comm.all_reduce(flow.ones(2, dtype=flow.int32 if odd else flow.float32)),
        lambda: comm.broadcast(flow.ones(2), odd),
        lambda: comm.barrier() if odd else comm.all_reduce(flow.ones(2)),
    ):
        with pytest.raises(flow.DivergenceError, match=f"rank {LAST}: comm"):
            call()
    with pytest.raises(RuntimeError, match=rf"rank {LAST} sends shape \(2,\) to rank 0"):
        comm.all_to_all([flow.ones(1) for _ in RANKS], [flow.ones(1 + odd) for _ in RANKS])


def test_bad_arguments():
    x = flow.ones(2)
    spread = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
    for error, words, call in [
        (TypeError, "expected a tensor, not list", lambda: comm.all_reduce([1])),
        (RuntimeError, "this one is global", lambda: comm.all_reduce(spread)),
        (ValueError, f"src is {SIZE}", lambda: comm.broadcast(x, SIZE)),
        (TypeError, "dst must be a rank", lambda: comm.reduce(x, 0.0)),
        (ValueError, "which is this rank", lambda: comm.send(x, RANK)),
        (ValueError, "one tensor per rank", lambda: comm.all_gather([], x)),
        (RuntimeError, "must have shape", lambda: comm.all_gather([flow.ones(3)] * SIZE, x)),
        (RuntimeError, "one dtype", lambda: comm.all_gather([x] * SIZE, x.to(flow.int64))),
        (RuntimeError, "parts of shape", lambda: comm.all_gather_into_tensor(flow.ones(9), x)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_an_argument_that_only_one_rank_can_check_is_an_error_on_all():
    pieces = [flow.ones(2) for _ in RANKS]
    odd = flow.ones(3 if RANK == LAST else 2)
    with pytest.raises(TypeError, match="gather_list must be a list"):
        comm.gather(flow.ones(2), dst=0)
    with pytest.raises(ValueError, match="scatter_list must have one tensor per rank"):
        comm.scatter(flow.ones(2), pieces * 2, src=0)
    with pytest.raises(RuntimeError, match=rf"tensor_list\[{LAST}\] must have shape \(3,\)"):
        comm.all_gather(pieces, odd)
    with pytest.raises(RuntimeError, match=rf"input_list\[{LAST}\] must have shape \(3,\)"):
        comm.reduce_scatter(odd, pieces)
