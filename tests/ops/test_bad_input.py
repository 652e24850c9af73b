"""Bad calls from every family raise PyTorch's exception type on every rank, and lose nothing."""

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import S, make, placements

X = np.arange(15, dtype=np.float32).reshape(5, 3)
LABELS = np.array([0, 2, 1, 1, 0])

#: By the start of the message, a call on `X` and `LABELS`.
CALLS = {
    ".*: keepdim .*NoneType": lambda m, x, i: x.amax(0, keepdim=None),
    "as_strided: .*out of bounds": lambda m, x, i: x.as_strided((4, 4), (4, 1)),
    "bincount: .* -1": lambda m, x, i: m.bincount(i - 1),
    "bincount: .*float32": lambda m, x, i: m.bincount(x[0]),
    r"cdist: .*\(3, 5\)": lambda m, x, i: m.cdist(x, x.T),
    "clone: .*list": lambda m, x, i: m.clone([1.0]),
    "clone: .*'C'": lambda m, x, i: x.clone(memory_format="C"),
    "del: ": lambda m, x, i: x.__delitem__(0),
    "embedding_bag: an offset is 9": lambda m, x, i: m.nn.functional.embedding_bag(
        i, x, i[:2] // 2 * 9
    ),
    r"fill_diagonal_: .*\(5,\)": lambda m, x, i: i.fill_diagonal_(0),
    r"float: .*\(5, 3\)": lambda m, x, i: float(x),
    "gather: index 3": lambda m, x, i: x.gather(1, i[:, None] + 1),
    "histc: .*not finite": lambda m, x, i: (1 / x).histc(),
    r"index: .*mask \(1,\)": lambda m, x, i: x[[True]],
    "index: index 5": lambda m, x, i: x[i + 3],
    "index_add: index 5": lambda m, x, i: x.index_add_(0, i + 3, x.clone()),
    "linalg.norm: .*'fro'": lambda m, x, i: m.linalg.norm(x[0], "fro"),
    "masked_fill: .*inf": lambda m, x, i: i.masked_fill_(i > 0, np.inf),
    r"median: .*\(0, 3\)": lambda m, x, i: x[:0].median(0),
    "narrow: start .*0.5": lambda m, x, i: x.narrow(0, 0.5, 1),
    "one_hot: class 2": lambda m, x, i: m.nn.functional.one_hot(i, 2),
    "pad: .* not 1": lambda m, x, i: m.nn.functional.pad(x, 1),
    "pixel_shuffle: 4 ": lambda m, x, i: m.pixel_shuffle(x[:, None, :], 2),
    "repeat_interleave: .*negative": lambda m, x, i: x.repeat_interleave(i - 1, 0),
    "repeat_interleave: .* 3.* 4": lambda m, x, i: x.repeat_interleave(i, 0, output_size=3),
    "scatter_add_: .*float": lambda m, x, i: x.scatter_add_(1, i[:, None], 1.0),
    "scatter_reduce: index 3": lambda m, x, i: x.scatter_reduce_(1, i[:, None] + 1, x + 1, "amax"),
    r"searchsorted: .*\(5,\)": lambda m, x, i: m.searchsorted(x, i),
    "sum: dim is given twice": lambda m, x, i: x.sum(dim=0, axis=1),
    "sum: keepdim .*str": lambda m, x, i: x.sum(0, keepdim="yes"),
    "topk: k .*1.5": lambda m, x, i: x.topk(1.5),
    "unfold: .*size 9": lambda m, x, i: x.unfold(0, 9, 1),
    "view: .*float64": lambda m, x, i: x.view(m.float64),
}


@pytest.mark.mpi
@pytest.mark.parametrize("message", CALLS)
def test_a_bad_call_raises_as_in_pytorch(message):
    call = CALLS[message]
    with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as expected:
        call(torch, torch.tensor(X), torch.tensor(LABELS))
    placement = placements()[-1]
    x, labels = (make(array, (S(0),) * placement.ranks.ndim, placement) for array in (X, LABELS))
    with pytest.raises(expected.type, match=f"^{message}"):
        call(flow, x, labels)
    assert (x.tolist(), labels.tolist()) == (X.tolist(), LABELS.tolist())


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 1])
def test_a_write_through_overlapping_windows_is_refused(dim):
    x = make(X, S(dim))
    with pytest.raises(RuntimeError, match=r"overlap|share one memory location"):
        x.unfold(0, 3, 1).add_(1)
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize("name", ["sum", "nansum", "mean", "prod", "cumsum", "cumprod", "softmax"])
def test_pythons_float_is_a_dtype(name):
    x = flow.ones(2, dtype=int)
    assert (x.dtype, x.to(bool).dtype, flow.finfo(float).bits) == (flow.int64, flow.bool, 64)
    assert getattr(x.float(), name)(0, dtype=float).dtype == flow.float64


@pytest.mark.parametrize("name", ["complex64", "fft", "polar", "view_as_complex"])
def test_complex_numbers_are_refused_by_name(name):
    with pytest.raises(AttributeError, match="complex numbers and FFT are not supported"):
        getattr(flow, name)
