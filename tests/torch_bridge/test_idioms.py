"""The idioms that the bridge recognises, and code that only looks like them."""

import pytest
import torch

import distrt as flow
from tests.torch_bridge.pairs import Net, assert_agrees, batch
from tests.torch_bridge.test_graphs import Call


def attention(between=lambda shared, repeated: None, is_transposed=False):
    def body(self, x):
        query = self.linear(x)
        shared = query[:, :2, None] * 2
        source = shared.mT if is_transposed else shared
        repeated = source.expand(-1, -1, 3, -1, -1).reshape(query.shape)
        between(shared, repeated)
        return torch.nn.functional.scaled_dot_product_attention(query, repeated, repeated)

    return Net(body)


def test_a_graph_never_repeats_the_keys():
    graph = Call(flow.from_torch(attention()))
    graph(batch(5, 6, 4, 4))
    assert repr(graph).count("expand(") == 0


@pytest.mark.mpi
@pytest.mark.parametrize(
    "module",
    [
        attention(),
        attention(is_transposed=True),
        attention(lambda shared, repeated: shared.data.add_(1)),
        attention(lambda shared, repeated: repeated[:, 1].add_(1)),
        attention(lambda shared, repeated: repeated.register_hook(lambda grad: 2 * grad)),
    ],
)
def test_attention_on_repeated_keys(module):
    assert_agrees(module, batch(5, 6, 4, 4))


def test_a_draw_that_has_been_written_to_is_read():
    model = flow.from_torch(Net(lambda self, x: [bool(torch.rand([]).sub_(k) < 0) for k in (0, 1)]))
    assert model(batch()) == [False, True]
