"""A reason that a function states reaches the transfers inside it, and no others."""

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from distrt._core.state import state
from distrt._core.trace.origins import explicit_transfers
from distrt.debug import ImplicitTransferError, no_implicit_transfers
from tests.layouts import WORLD, P, make

pytestmark = pytest.mark.mpi
VALUES = np.arange(6, dtype=np.float32)

first = explicit_transfers("the first reason")
second = explicit_transfers("the second reason", "second", in_backward=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (first(flow.relu), ("relu", "the first reason", False)),
        (second(first(flow.relu)), ("second", "the second reason", True)),
        (first(second(flow.relu)), ("relu", "the first reason", True)),
    ],
)
def test_the_outermost_reason_is_reported(function, expected):
    x = make(VALUES, P)
    with no_implicit_transfers(), flow.debug.trace() as t:
        function(x)
    found = [(e.op, e.reason, e.in_backward) for e in t.events if e.explicit]
    assert found == [expected] * (WORLD > 1)
    assert all(event.filename == __file__ for event in t.events)


@pytest.mark.parametrize("function", [lambda x: x.relu(), nn.ReLU(), nn.ReLU().forward])
def test_a_reason_does_not_cover_the_users_code_or_a_module(function):
    x = make(VALUES, P)
    with no_implicit_transfers(), pytest.raises(ImplicitTransferError, match="before relu"):
        first(function)(x)
    assert state.origin is None and not state.in_backward
