"""Sharing memory with NumPy and PyTorch."""

import gc

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import S, everywhere

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def test_from_numpy_shares_memory_and_follows_the_strides():
    array = np.arange(24.0).reshape(4, 6)[::2].T
    tensor = flow.from_numpy(array)
    assert tensor.stride() == torch.from_numpy(array).stride()
    assert tensor.data_ptr() == array.ctypes.data
    tensor[0].add_(100)
    array[1] = -1
    assert tensor.tolist() == array.tolist() and array[0].tolist() == [100, 112]
    with pytest.raises(RuntimeError, match="view"):
        tensor.view(-1)


def test_arrays_that_cannot_be_shared():
    for array in (np.arange(3)[::-1], np.arange(3, dtype=">i4")):
        with pytest.raises(ValueError, match="Pass a copy"):
            flow.from_numpy(array)
        assert flow.as_tensor(array).tolist() == array.tolist()
    with pytest.raises(TypeError, match="uint32"):
        flow.from_numpy(np.zeros(2, np.uint32))
    with pytest.raises(TypeError, match="list"):
        flow.from_dlpack([1])


def test_numpy_reads_a_tensor_in_place_unless_it_is_asked_to_copy():
    tensor = flow.zeros(3)
    np.asarray(tensor)[0] = np.from_dlpack(tensor)[1] = np.array(tensor)[2] = 1
    assert tensor.tolist() == [1, 1, 0]
    assert np.asarray(tensor, np.int8).dtype == np.int8
    with pytest.raises(ValueError, match="cannot be shared"):
        np.asarray(tensor.bfloat16(), copy=False)


@pytest.mark.parametrize("name", DTYPES)
def test_dlpack_with_pytorch_both_ways(name):
    theirs = torch.zeros(2, 3, dtype=getattr(torch, name)).t()
    ours = flow.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert (ours.dtype, ours.stride()) == (getattr(flow, name), (1, 3))
    assert (back.dtype, back.stride(), back.data_ptr()) == (theirs.dtype, (1, 3), theirs.data_ptr())
    ours[0].fill_(1)
    assert theirs[:, 0].tolist() == [1, 0, 0]
    del theirs, ours
    gc.collect()
    assert back[0].tolist() == [1, 1]


@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack, torch.from_dlpack])
def test_autocast_sees_writes_through_a_foreign_array(share):
    weight = flow.ones(1, 1)
    foreign = share(weight)
    weight.requires_grad = True
    with flow.autocast("cpu"):
        assert (weight @ weight).item() == 1
        foreign[0, 0] = 3
        assert (weight @ weight).item() == 9


def test_dlpack_refuses_a_tensor_that_requires_grad():
    with pytest.raises(BufferError, match="detach"):
        torch.from_dlpack(flow.ones(2, requires_grad=True))


@pytest.mark.mpi
def test_a_global_tensor_gives_its_value_to_numpy_and_only_its_shard_to_dlpack():
    x = flow.arange(5, placement=everywhere(), sbp=S(0))
    assert np.asarray(x).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(BufferError, match="to_local"):
        torch.from_dlpack(x)
    torch.from_dlpack(x.to_local()).mul_(2)
    assert x.tolist() == [0, 2, 4, 6, 8]
