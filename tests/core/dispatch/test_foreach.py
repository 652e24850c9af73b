"""One in-place op on many tensors."""

import numpy as np
import pytest

import distrt as flow
from distrt._core.dispatch.foreach import foreach_update
from distrt._core.tensor.mutation import update
from distrt._ops.optimizer_steps import SgdStep

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
ATTRIBUTES = {"maximize": False, "penalizes": False, "nesterov": False}
#: No count and no flag, then weight decay, learning rate, momentum and dampening.
SHARED = [None, None, 0.0, 0.5, 0.25, 0.0]
VALUES = np.arange(6, dtype=np.float32).reshape(3, 2)


def step(parameters, buffers, grads):
    foreach_update(SgdStep, [parameters, buffers], [grads], lambda place: SHARED, **ATTRIBUTES)


def columns():
    """Rows that run together, and rows whose gradient and state are laid out otherwise."""
    everywhere, first = flow.placement.all("cpu"), flow.placement("cpu", [0])
    rows = [
        (everywhere, B, B, B),
        (everywhere, B, S(0), S(0)),
        (first, S(0), S(0), S(0)),
        (everywhere, S(1), S(1), S(1)),
        (everywhere, S(0), S(0), P),
        (None, None, None, None),
    ]
    return [
        [flow.tensor(factor * VALUES, placement=row[0], sbp=row[column]) for row in rows]
        for column, factor in enumerate([1, 4, 2], 1)
    ]


@pytest.mark.mpi
def test_it_is_update_on_each_row():
    together, apart = columns(), columns()
    step(*together)
    for parameter, buffer, grad in zip(*apart, strict=True):
        update(SgdStep, [parameter, buffer], grad, *SHARED, **ATTRIBUTES)
    for column, expected in enumerate([-0.5 * VALUES, 3 * VALUES]):
        for got, alone in zip(together[column], apart[column], strict=True):
            assert got._spec is alone._spec
            assert (got._lineage, got._version) == (alone._lineage, alone._version)
            whole = got.to_global(flow.placement.all("cpu"), B) if got.is_global else got
            np.testing.assert_array_equal(whole.numpy(), expected)


def test_views_of_one_base_are_all_written():
    base = flow.tensor(VALUES)
    parameters = [base[0], flow.ones(2), base.t()[:, 1]]
    step(parameters, [flow.zeros(2) for _ in parameters], [flow.ones(2, 2)[0]] * 3)
    assert base.tolist() == [[-0.5, 0.5], [1.5, 2.5], [4, 5]]
    assert parameters[1].tolist() == [0.5, 0.5]


def test_an_expanded_target_is_refused_before_its_neighbours_change():
    parameters = [flow.ones(2), flow.ones(1).expand(2).detach()]
    with pytest.raises(RuntimeError, match="share one memory location"):
        step(parameters, [flow.zeros(2), flow.zeros(2)], [flow.ones(2)] * 2)
    assert parameters[0].tolist() == [1, 1]
