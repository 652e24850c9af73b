"""Routing on "cuda"."""

import pytest

from tests.layouts import only_on
from tests.ops.test_routing import losses

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("cuda")]


@only_on(2)
@pytest.mark.parametrize("is_graph", [False, True])
def test_a_mixture_of_experts_has_the_losses_of_one_cpu_rank(is_graph):
    assert losses("cuda", is_graph=is_graph) == pytest.approx(losses(None), rel=1e-4)
