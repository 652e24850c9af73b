"""`flow.auto.search` on "cuda", in a process that has already used its GPU."""

import pytest

import distrt as flow
from tests.auto.models import mlp, squared_error, train
from tests.layouts import S, only_on

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("cuda")]


@only_on(1, 2)
def test_training_goes_on_after_a_search():
    gpus, model, x = flow.placement.all("cuda"), mlp(16, 64), flow.linspace(-1, 1, 64).view(4, 16)
    losses = train(model, squared_error, (x,), flow.auto.Strategy(gpus, (S(0),), zero_stage=3))
    strategy = flow.auto.search(model, squared_error, (x,), gpus)
    losses += train(model, squared_error, (x,), strategy)
    reference = mlp(16, 64)
    expected = [*train(reference, squared_error, (x,)), *train(reference, squared_error, (x,))]
    assert strategy.placement.type == "cuda" and losses == pytest.approx(expected, abs=1e-5)
