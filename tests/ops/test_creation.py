"""Creation: dtype inference, bad input, layouts and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements, sbps, transfers
from tests.ops.compare import value_of

DATA = [
    lambda m: 1.5,
    lambda m: [],
    lambda m: [[], []],
    lambda m: range(3),
    lambda m: (True, False),
    lambda m: [True, 2],
    lambda m: [2**62 + 1, 1],
    lambda m: [1e40, 1],
    lambda m: np.float64(2),
    lambda m: [np.float64(1), 2.0],
    lambda m: [np.float16(1), 2],
    lambda m: [np.float16(1), 2.0],
    lambda m: [np.uint8(1), np.int8(-2)],
    lambda m: [np.arange(2, dtype=np.int32), np.arange(2, dtype=np.int32)],
    lambda m: [m.tensor(1.0, dtype=m.float64), 2],
    lambda m: [m.tensor([1]), m.tensor([2])],
    lambda m: m.tensor([1, 2], dtype=m.int16),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data", DATA)
def test_tensor_infers_what_pytorch_does(data):
    found, expected = value_of(flow.tensor(data(flow))), value_of(torch.tensor(data(torch)))
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.array, expected.array, strict=True)


def test_tensor_copies_and_has_no_history():
    array, source = np.zeros(2), flow.zeros(2, requires_grad=True)
    from_array, from_tensor = flow.tensor(array).fill_(1), flow.tensor(source).fill_(1)
    assert array.tolist() == source.tolist() == [0, 0]
    assert not from_array.requires_grad and not from_tensor.requires_grad


def test_constructors_take_sizes_or_data():
    assert flow.Tensor().shape == (0,)
    assert flow.Tensor(2, 3).shape == flow.Tensor(flow.Size([2, 3])).shape == (2, 3)
    assert flow.Tensor((2, 3)).tolist() == [2.0, 3.0]
    assert flow.Tensor(np.arange(2)).dtype is flow.float32
    assert isinstance(flow.LongTensor(3), flow.LongTensor)
    assert not isinstance(flow.ones(2), flow.LongTensor)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "uint8", "int64"])
def test_limits_are_pytorchs(name):
    info, fields = "iinfo", ["bits", "min", "max", "dtype"]
    if "float" in name:
        info, fields = "finfo", [*fields, "eps", "tiny", "smallest_normal", "resolution"]
    ours, theirs = (getattr(m, info)(getattr(m, name)) for m in (flow, torch))
    assert [getattr(ours, field) for field in fields] == [getattr(theirs, f) for f in fields]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda **at: flow.tensor([[1, 2], [3]], **at), ValueError, "ragged"),
        (lambda **at: flow.tensor([1, [2]], **at), ValueError, "ragged"),
        (lambda **at: flow.tensor([flow.ones(2)], **at), ValueError, "flow.stack"),
        (lambda **at: flow.tensor(["1"], **at), TypeError, "not str"),
        (lambda **at: flow.tensor([1, None], **at), TypeError, "not NoneType"),
        (lambda **at: flow.tensor(np.ones(2, complex), **at), TypeError, "complex128"),
        (lambda **at: flow.tensor([2**63], **at), RuntimeError, "overflow"),
        (lambda **at: flow.LongTensor([np.array([1e30])], **at), RuntimeError, "overflow"),
        (lambda **at: flow.tensor([300], dtype=flow.uint8, **at), RuntimeError, "300"),
        (lambda **at: flow.tensor([flow.nan], dtype=flow.int32, **at), RuntimeError, "NaN"),
        (lambda **at: flow.full((1,), 300, dtype=flow.int8, **at), RuntimeError, "300"),
        (lambda **at: flow.full((1,), 7e4, dtype=flow.float16, **at), RuntimeError, "70000"),
        (lambda **at: flow.full((1,), 2**63, **at), RuntimeError, "overflow"),
        (lambda **at: flow.ones(1, **at).long().fill_(flow.inf), RuntimeError, "inf"),
        (lambda **at: flow.ones(2, **at).fill_(flow.ones(2, **at)), RuntimeError, "no dimensions"),
        (lambda **at: flow.zeros(-1, **at), RuntimeError, "negative"),
        (lambda **at: flow.zeros(2.0, **at), TypeError, "integers"),
        (lambda **at: flow.zeros(**at), TypeError, "size"),
        (lambda **at: flow.zeros(2, pin_memory=True, **at), TypeError, "pin_memory"),
        (lambda **at: flow.zeros(2, device="cpu", **at), ValueError, "not both"),
        (lambda **at: flow.arange(0, 5, 0, **at), RuntimeError, "steps of 0"),
        (lambda **at: flow.arange(5, 0, **at), RuntimeError, "away from"),
        (lambda **at: flow.arange(flow.inf, **at), RuntimeError, "inf"),
        (lambda **at: flow.arange(3, requires_grad=True, **at), RuntimeError, "floating"),
    ],
)
def test_bad_input_raises_on_every_rank(call, error, words):
    with pytest.raises(error, match=words):
        call(placement=flow.placement("cpu", [0]), sbp=S(0))


@pytest.mark.mpi
def test_data_that_only_one_rank_cannot_read_raises_on_all():
    data = [[1, 2], [3]] if RANK == WORLD - 1 else [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=f"(?s)ragged.*rank {WORLD - 1}"):
        flow.tensor(data, placement=everywhere(), sbp=B)
    if WORLD > 1:
        with pytest.raises(RuntimeError, match="same on every rank"):
            flow.tensor([[1]] if RANK else [1], placement=everywhere(), sbp=S(1))
    assert flow.ones(5, placement=everywhere(), sbp=S(0)).sum().item() == 5


@pytest.mark.mpi
def test_like_keeps_the_layout_and_moves_nothing():
    for placement in placements():
        for sbp in sbps(2, placement):
            x = make(np.ones((5, 3)), sbp, placement)
            with transfers() as moved:
                made = [flow.ones_like(x), flow.rand_like(x), x.new_ones(2, 7), flow.tensor(x)]
                made += [x.fill_(2), x.normal_(), x.zero_()]
            assert not moved
            assert {(each.placement, each.sbp, each.dtype) for each in made} == {
                (placement, sbp, flow.float64)
            }


def test_like_keeps_the_order_of_dimensions():
    x = flow.ones(2, 3, 4).permute(2, 0, 1)
    assert flow.zeros_like(x).stride() == flow.randn_like(x).stride() == x.stride()


@pytest.mark.mpi
def test_ranges_have_the_same_bits_in_every_layout():
    for make_range, arguments in [(flow.arange, (0.1, 99.7, 0.7)), (flow.linspace, (-3, 0.1, 101))]:
        for sbp in (B, P, S(0)):
            found = make_range(*arguments, placement=everywhere(), sbp=sbp)
            assert found.tolist() == make_range(*arguments).tolist()


@pytest.mark.mpi
@pytest.mark.parametrize("create", [flow.ones, flow.eye, flow.rand])
def test_a_rank_allocates_little_more_than_its_shard(create):
    tracemalloc.start()
    try:
        x = create(2048, 2048, placement=everywhere(), sbp=S(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * x.to_local().numel() * 4 + (2 << 20)


@pytest.mark.mpi
@pytest.mark.parametrize("construct", [flow.Tensor, flow.DoubleTensor])
def test_a_constructor_with_a_device_copies_the_shard_of_a_global_tensor(construct):
    for ranks in (flow.placement.all("cpu"), flow.placement("cpu", [0])):
        x = flow.arange(3.0, placement=ranks, sbp=flow.sbp.split(0))
        local = construct(x, device="cpu")
        assert local.is_local and local.tolist() == x.to_local().tolist()
        local.zero_()
        assert construct(x).is_global and x.tolist() == [0, 1, 2]


def test_conversions_take_a_memory_format_and_a_positional_copy():
    x = flow.ones(2, 3).t()
    for name in [
        "bool",
        "byte",
        "char",
        "short",
        "int",
        "long",
        "half",
        "bfloat16",
        "float",
        "double",
        "cpu",
    ]:
        assert getattr(x, name)(memory_format=flow.contiguous_format).stride() == (2, 1)
        assert getattr(x, name)(memory_format=flow.preserve_format).stride() == (1, 3)
    assert x.type(flow.int64, memory_format=flow.contiguous_format).stride() == (2, 1)
    x.to(flow.float32, False, True).zero_()
    assert x.all() and x.to(flow.float32, True, False) is x
