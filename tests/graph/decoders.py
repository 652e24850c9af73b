"""The benchmark's decoders, trained under autocast."""

import copy
import runpy
from collections import Counter
from pathlib import Path

import distrt as flow
from tests.graph.graphs import graph_of, instructions

_DECODERS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/bench/speed/decoders.py"))
_PRODUCTS_AND_ATTENTION = ("linear", "einsum", "fused[einsum cast]", "batched[", "scaled", "atten")
#: These launch nothing, as long as each reshape is a view.
_FREE = ("reshape", "permute", "slice", "empty", "gradient")


def block_of(name, device, length, width):
    """What one block adds to a graph's instructions. The gradients are held to eager mode's."""
    counts = []
    for layers in (1, 2):
        flow.manual_seed(0)
        model = _DECODERS[name](flow, _DECODERS["Sizes"](width, length, width, layers, 2))
        tokens = flow.randint(0, width, (2, length)).to(device)
        counts.append(Counter(instructions(_checked_graph(model.to(device), tokens))))
    return counts[1] - counts[0]


def other_kernels(block):
    names = block.elements()
    return [name for name in names if not name.startswith(_PRODUCTS_AND_ATTENTION + _FREE)]


def _checked_graph(model, tokens):
    def backward(module):
        with flow.autocast(tokens.device.type, flow.bfloat16):
            loss = module(tokens).float().square().mean()
        loss.backward()
        return [parameter.grad for parameter in module.parameters()]

    twin = copy.deepcopy(model)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = graph_of(lambda: backward(model), model, optimizer=optimizer)
    for found, expected in zip(graph(), backward(twin), strict=True):
        assert (found - expected).abs().max() <= 2**-6 * expected.abs().max()
    return graph
