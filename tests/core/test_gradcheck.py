"""`gradcheck` accepts right gradients and finds each kind of wrong one, on every rank."""

import itertools

import numpy as np
import pytest

import distrt as flow
from distrt.autograd import GradcheckError, gradcheck, gradgradcheck
from tests.layouts import RANK, WORLD, B, S, everywhere, make, placements, sbps

VALUES = np.array([[0.5, -1.0], [2.0, 0.25]])


def local():
    return flow.tensor(VALUES, requires_grad=True)


def square_with(backward):
    class Square(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Square.apply


@pytest.mark.mpi
@pytest.mark.parametrize("fast_mode", [False, True])
def test_right_and_wrong_gradients_local_and_global(fast_mode):
    def right(x, power, unused):
        return (x @ x.T).sin(), x.argmax(), (x**power).sum()

    options = {"fast_mode": fast_mode, "raise_exception": False}
    placement = placements()[-1]
    layouts = sbps(2, placement)[1:3] if fast_mode else sbps(2, placement)[-1:]
    for x in [local(), *(make(VALUES, sbp, placement, requires_grad=True) for sbp in layouts)]:
        assert gradcheck(right, (x, 3, x[:0].detach().requires_grad_()), **options)
        assert gradgradcheck(lambda x: x.sin().sum(0), x, **options)
        assert not gradcheck(square_with(lambda grad, x: grad * x.T * 2), x, **options)
        assert not gradgradcheck(square_with(lambda grad, x: grad * x.detach() * 2), x, **options)
        assert x.tolist() == VALUES.tolist()
        assert x.grad is None


@pytest.mark.mpi
def test_a_gradient_that_is_wrong_on_one_rank_raises_on_all():
    def backward(grad, x):
        right = (2 * grad * x).to_global(sbp=B)
        right._data *= 1 + (RANK == WORLD - 1)
        return right

    with pytest.raises(GradcheckError, match="mismatch for output 0 with respect to input 0"):
        gradcheck(square_with(backward), make(VALUES, B, requires_grad=True))


@pytest.mark.mpi
def test_parameters_that_the_function_reaches_through_a_module():
    model = flow.distribute(flow.nn.Linear(2, 2).double(), everywhere())
    flow.nn.parallel.enable_zero(model, None, stage=3)
    x = make(VALUES, S(0))
    pending = model(x).square().sum()
    assert gradcheck(lambda *_: model(x).tanh(), tuple(model.parameters()))
    assert gradgradcheck(flow.tanh, x.requires_grad_(), gen_non_contig_grad_outputs=True)
    pending.backward()


def test_other_faults():
    runs = itertools.count()
    drifting = square_with(lambda grad, x: grad * x * (2 + 1e-9 * next(runs)))
    assert gradcheck(drifting, local(), nondet_tol=1e-6)
    for function, message in [
        (drifting, "not reentrant"),
        (square_with(lambda grad, x: 2 * grad * x + 1e-9), "not multiplied by grad_output"),
        (square_with(lambda grad, x: grad * np.nan), "mismatch"),
        (lambda x: x.detach() * 2, "mismatch"),
    ]:
        with pytest.raises(GradcheckError, match=message):
            gradcheck(function, local())


def test_bad_arguments():
    with pytest.raises(ValueError, match="requires grad"):
        gradcheck(flow.sin, local().detach())
    with pytest.raises(NotImplementedError, match="forward mode"):
        gradgradcheck(flow.sin, local(), check_fwd_over_rev=True)
    with pytest.warns(UserWarning, match="double precision"):
        gradcheck(flow.sin, local().float(), raise_exception=False)
