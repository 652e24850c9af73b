"""The whole op table through nn.Graph, against eager."""

import functools

import numpy as np
import pytest

import distrt as flow
from tests.graph.graphs import graph_of
from tests.layouts import WORLD, make, placements
from tests.ops.compare import assert_matches, layout_cases, value_of
from tests.ops.row import all_rows

every_row = pytest.mark.parametrize("row", all_rows(), ids=repr)

#: Rows with a shape that depends on values, or that return Python values. A graph refuses them.
READ_VALUES = {
    "__contains__",
    "__getitem__:mask",
    "__getitem__:scalar",
    "__setitem__:counted",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "one_hot:counted",
    "repeat_interleave:counted",
    "unique",
    "unique_consecutive",
}
#: Rows that step an optimizer, which a graph does itself: see test_training.py.
STEP = {"Adagrad", "AdamW", "RMSprop", "SGD", "clip_grad_norm_"}


def with_gradients(row, *inputs):
    outputs = row.function(flow, *inputs)
    outputs = [outputs] if isinstance(outputs, flow.Tensor) else list(outputs)
    if recorded := [output for output in outputs if output.requires_grad]:
        flow.autograd.backward(recorded, [output.detach().sin() for output in recorded])
    return [*outputs, *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def check(row, tensor_makers):
    def inputs(arrays):
        needs = row.differentiated(arrays)
        parts = zip(tensor_makers, arrays, needs, strict=True)
        return [maker(array).requires_grad_(need) for maker, array, need in parts]

    def values(tensors):
        return {f"result {index}": value_of(tensor) for index, tensor in enumerate(tensors)}

    arrays = row.arrays()
    graph = graph_of(functools.partial(with_gradients, row))
    if row.name in READ_VALUES | STEP:
        with pytest.raises(RuntimeError, match=r"nn.Graph cannot record, at .*tests/ops/"):
            graph(*inputs(arrays))
        return
    # Recorded on other values, so that a value which the recording froze shows.
    graph(*inputs([np.flip(array).copy() if array.ndim else array for array in arrays]))
    found = values(graph(*inputs(arrays)))
    assert graph.builds == 1
    assert_matches(found, values(with_gradients(row, *inputs(arrays))), 1e-6, row)


@every_row
def test_local(row):
    check(row, [flow.tensor] * len(row.arrays()))


@pytest.mark.mpi
@pytest.mark.skipif(WORLD == 1, reason="on one rank this is the local test again")
@every_row
def test_global(row):
    placement = placements()[-1]
    layouts = layout_cases(row, row.arrays(), placement, 1)[0]
    check(row, [functools.partial(make, sbp=sbp, placement=placement) for sbp in layouts])
