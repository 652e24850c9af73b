import numpy as np
import pytest

import distrt as flow
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements, sbps, transfers

pytestmark = pytest.mark.mpi
several_ranks = pytest.mark.skipif(WORLD == 1, reason="needs ranks that can differ")


@pytest.mark.parametrize("lengths", [(3, 2, 2, 0), (1, 0, 6, 0), (0, 1, 1, 5), (0, 0, 0, 0)])
def test_pieces_of_any_lengths_join_in_rank_order(lengths):
    whole = np.arange(2.0 * sum(lengths[:WORLD])).reshape(-1, 2)
    rows = slice(sum(lengths[:RANK]), sum(lengths[: RANK + 1]))
    piece = flow.tensor(whole[rows], requires_grad=True)
    x = piece.to_global(placement=everywhere(), sbp=S(0))
    assert x.tolist() == whole.tolist()
    assert x.to_local().tolist() == np.array_split(whole, WORLD)[RANK].tolist()
    (x * x).sum().backward()
    assert piece.grad.tolist() == (2 * whole[rows]).tolist()


def test_under_broadcast_the_first_rank_wins_and_gets_the_gradient():
    mine = flow.tensor([RANK + 1.0], requires_grad=True)
    x = mine.to_global(everywhere(), B)
    assert x.to_local().tolist() == [1]
    assert mine.tolist() == [RANK + 1]
    (x * 3).sum().backward()
    assert mine.grad.tolist() == [3 if RANK == 0 else 0]


def test_under_partial_sum_each_rank_is_an_addend():
    mine = flow.tensor([[0.0, 2.0, 5.0, 0.0][RANK]], requires_grad=True)
    x = flow.local_to_global(mine, everywhere(), P, check_meta=False).global_to_global(sbp=P)
    total = [0, 2, 7, 7][WORLD - 1]
    assert (x.item(), float(x), int(x), bool(x)) == (total, total, total, total > 0)
    (x * 3).sum().backward()
    assert mine.grad.tolist() == [3]


def test_the_gradients_of_a_broadcast_tensors_copies_are_summed():
    x = make([1.0, 1.0], B, requires_grad=True)
    (x.to_local() * (RANK + 1)).sum().backward()
    assert x.grad.to_local().tolist() == [WORLD * (WORLD + 1) / 2] * 2


def test_a_round_trip_changes_no_value_and_no_gradient():
    array = np.arange(15, dtype=np.float32).reshape(5, 3)
    for placement in placements():
        for sbp in sbps(2, placement):
            x = make(array, sbp, placement, requires_grad=True)
            y = x.to_local().to_global(placement, sbp)
            assert y.tolist() == array.tolist()
            (y * y).sum().backward()
            assert x.grad.tolist() == (2 * array).tolist(), (placement, sbp)


def test_balanced_pieces_share_memory_both_ways():
    piece = flow.ones(2)
    with transfers() as moved:
        x = piece.to_global(everywhere(), S(0))
    assert not moved
    copied, local_copy = piece.to_global(everywhere(), S(0), copy=True), x.to_local(copy=True)
    x.to_local().mul_(2)
    piece.add_(1)
    x.mul_(2)
    assert piece.tolist() == x.to_local().tolist() == [6, 6]
    assert copied.to_local().tolist() == local_copy.tolist() == [1, 1]


def test_a_rank_outside_the_placement_sees_the_metadata_and_the_value():
    last = flow.placement("cpu", [WORLD - 1])
    mine = flow.ones(2, 3, dtype=flow.int32) if RANK == WORLD - 1 else flow.tensor([])
    x = mine.to_global(last, S(1)) + 1
    assert (x.shape, x.dtype, x.sbp, x.placement) == ((2, 3), flow.int32, (S(1),), last)
    assert x.to_local().shape == ((2, 3) if RANK == WORLD - 1 else (0, 0))
    assert x.tolist() == [[2] * 3] * 2


def test_one_ranks_piece_that_requires_grad_draws_all_into_backward():
    piece = flow.ones(RANK + 1, requires_grad=RANK == 0)
    x = piece.to_global(everywhere(), S(0))
    (x * x).sum().backward()
    assert piece.grad is None if RANK else piece.grad.tolist() == [2]


@several_ranks
@pytest.mark.parametrize("sbp", [B, P, S(0)])
def test_pieces_that_do_not_fit_raise_on_every_rank(sbp):
    with pytest.raises(
        RuntimeError, match=r"rank 0 has shape \(2, 3\) and rank 1 has shape \(2, 4"
    ):
        flow.ones(2, 4 if RANK == 1 else 3).to_global(everywhere(), sbp)
    with pytest.raises(RuntimeError, match="rank 0 has dtype float32 and rank 1 has int64"):
        flow.ones(2, dtype=flow.int64 if RANK == 1 else None).to_global(everywhere(), sbp)


@several_ranks
def test_whole_data_that_differs_raises_on_every_rank():
    with pytest.raises(RuntimeError, match="same on every rank, but rank 1"):
        flow.tensor([1.0, RANK], placement=everywhere(), sbp=S(0))


def test_local_and_global_tensors_do_not_mix():
    with pytest.raises(RuntimeError, match=r"add: local and global.*B on cpu.*local on cpu"):
        make([1.0], B) + flow.ones(1)
    with pytest.raises(RuntimeError, match="local and global"):
        make([1.0], B).copy_(flow.ones(1))
    assert (np.float64(2) * make([1.0], P) + np.int8(1)).tolist() == [3]


@several_ranks
def test_two_placements_do_not_mix():
    first, second = (make([1.0], B, flow.placement("cpu", rank)) for rank in (0, 1))
    with pytest.raises(RuntimeError, match=r"cpu \[0\] and cpu \[1\].\n.*to_global"):
        first * second


def test_one_rank_may_print_anything_and_read_what_is_broadcast():
    split, partial, whole = make([1.0, 2, 3, 4], S(0)), make([5.0], P), make(7.0, B)
    if RANK == 0:
        assert ("rank 0's piece [0:" in repr(split)) == (WORLD > 1)
        assert ("rank 0's addend" in f"{partial}") == (WORLD > 1)
        assert f"{whole:.1f}" == "7.0"
        assert whole.numpy() == 7
    assert split.tolist() == [1, 2, 3, 4]


def test_a_partial_sum_is_added_up_before_a_narrowing_cast():
    def total(*addends):
        mine = addends[RANK] if RANK < 2 else 0.0
        return flow.tensor([sum(addends) if WORLD == 1 else mine]).to_global(everywhere(), P)

    assert total(0.75, 0.75).long().tolist() == [1]
    assert total(1.0, -1.0).bool().tolist() == [False]
    assert total(70000.0, -69999.0).half().tolist() == [1]
    assert total(0.5, 0.25).double().sbp == (P,)
    target = make(np.zeros(1, np.int64), P).copy_(total(0.75, 0.75))
    assert (target.sbp, target.tolist()) == ((P,), [1])


@pytest.mark.parametrize("sbp", [B, P, S(0)])
@pytest.mark.parametrize("placement", [everywhere(), flow.placement("cpu", [0])])
def test_a_converted_tensor_may_be_written_under_autograd(sbp, placement):
    def gradients(add, relu):
        mine = flow.tensor([1.0, -9.0], requires_grad=True)
        offset = make(1.0, B, placement, requires_grad=True)
        y = relu(add((mine * 2).to_global(placement, sbp), offset))
        (y * y).sum().backward()
        return offset.grad.item(), None if mine.grad is None else mine.grad.tolist()

    assert gradients(flow.Tensor.add_, flow.relu_) == gradients(flow.add, flow.relu)


def test_the_other_side_of_such_a_write_never_gets_a_wrong_gradient():
    piece = flow.ones(2, requires_grad=True) * 2
    piece.to_global(everywhere(), S(0)).mul_(3)
    assert piece.tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="after mul_ had written its memory"):
        piece.sum().backward()


@pytest.mark.parametrize("sbp", [B, S(0)])
def test_ranks_outside_a_placement_go_on_with_backward_through_local_tensors(sbp):
    first = flow.placement("cpu", [0])
    weight = make([1.0, 2.0], S(0), requires_grad=True)
    (weight.to_global(first).to_local() * 3).to_global(first, sbp).sum().backward()
    assert weight.grad.tolist() == [3, 3]


def test_an_expanded_piece_becomes_a_tensor_that_can_be_written():
    assert flow.zeros(1).expand(2).to_global(everywhere(), S(0)).add_(1).sum().item() == 2 * WORLD


@several_ranks
def test_tensors_that_differ_only_in_a_number_never_pair_up():
    x = make([1.0, 2.0, 3.0, 4.0], S(0))
    with pytest.raises(flow.DivergenceError, match="different ops"):
        [x * 2, x * 3][RANK == 0].numpy()
    assert np.isnan((x * float("nan")).numpy()).all()
