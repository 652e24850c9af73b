import collections

import numpy as np
import pytest

import distrt as flow
from distrt.utils.global_view import current_global_mode, global_mode, to_global, to_local
from tests.layouts import RANK, WORLD, B, S, everywhere

pytestmark = pytest.mark.mpi

Pair = collections.namedtuple("Pair", "first second")


def test_containers_keep_their_types_their_ties_and_their_other_values():
    x = flow.full((2,), RANK)
    given = collections.OrderedDict(pair=Pair(x, "text"), rest=[(x, None)])
    joined = to_global(given, everywhere(), S(0))
    assert type(joined) is collections.OrderedDict and given["pair"].first is x
    assert joined["pair"].first is joined["rest"][0][0]
    assert joined["pair"].first.tolist() == np.repeat(range(WORLD), 2).tolist()
    back = to_local(joined)
    assert (back["pair"].first.tolist(), back["pair"].second) == ([RANK] * 2, "text")


def test_the_sbp_may_be_chosen_for_each_tensor():
    given = [flow.ones(()), flow.ones(2)]
    joined = to_global(given, everywhere(), lambda _, tensor: S(0) if tensor.ndim else B)
    assert [tensor.sbp for tensor in joined] == [(B,), (S(0),)]


def create():
    return [
        flow.arange(4, device="cpu"),
        flow.tensor([1, 2]),
        flow.as_tensor(np.ones(3)),
        flow.randn(3),
        flow.Tensor([1]),
    ]


def test_global_mode_nests_and_ends():
    local = flow.ones(2)
    with global_mode(True, everywhere()):
        assert {tensor.sbp for tensor in create()} == {(B,)}
        assert flow.ones_like(local).is_local
        with global_mode(True, everywhere(), S(0)):
            assert current_global_mode() == (True, everywhere(), (S(0),))
            assert {tensor.sbp for tensor in create()} == {(S(0),)}
            assert flow.tensor(1.0).sbp == (B,)
        with global_mode(False):
            assert all(tensor.is_local for tensor in create())
    assert all(tensor.is_local for tensor in create())
    with pytest.raises(ValueError, match="placement"):
        global_mode(True)


@pytest.mark.mpi
@pytest.mark.parametrize("is_recomputed", [False, True])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_functions_backward_has_the_mode_of_its_forward(is_global, is_recomputed):
    class Ramp(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * flow.arange(3.0))
            return x * x * flow.arange(3.0) / 2

        @staticmethod
        def backward(ctx, grad):
            assert flow.arange(3.0).is_global == ctx.saved_tensors[0].is_global == is_global
            return grad * flow.arange(3.0)

    mode = flow.utils.global_view.global_mode
    with mode(is_global, flow.placement.all("cpu")):
        x = flow.ones(3, requires_grad=True)
        y = flow.utils.checkpoint.checkpoint(Ramp.apply, x) if is_recomputed else Ramp.apply(x)
    with mode(not is_global, flow.placement.all("cpu")):
        y.sum().backward()
    assert x.grad.tolist() == [0, 1, 2]
