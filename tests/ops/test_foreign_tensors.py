"""A PyTorch tensor that is given to distrt is refused, with the way to convert it."""

import operator

import pytest
import torch

import distrt as flow

F = flow.nn.functional
CALLS = {
    "softmax": lambda x, t: F.softmax(t, 0),
    "second operand": flow.matmul,
    "in a list": lambda x, t: flow.cat([x, t]),
    "target": F.mse_loss,
    "in place": lambda x, t: flow.abs_(t),
    "zero_": lambda x, t: flow.zero_(t),
    "reshape": lambda x, t: flow.reshape(t, (4,)),
    "layer": lambda x, t: flow.nn.Linear(2, 2)(t),
    "parameter": lambda x, t: flow.nn.Parameter(t),
    "assigned": lambda x, t: operator.setitem(x, ..., t),
    "grad": lambda x, t: setattr(x, "grad", t),
    "optimizer": lambda x, t: flow.optim.SGD([t], lr=1),
    "+": operator.add,
    "reflected": lambda x, t: t * x,
    "+=": operator.iadd,
    "==": operator.eq,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_error_names_both_libraries_and_the_conversion(name):
    for foreign in (torch.ones(2, 2), torch.nn.Parameter(torch.ones(2, 2))):
        with pytest.raises(TypeError, match=r"PyTorch.*distrt.*flow\.from_torch\(tensor\)"):
            CALLS[name](flow.ones(2, 2), foreign)
