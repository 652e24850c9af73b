"""What the tests of checkpoints share."""

import contextlib
import errno
import json
import math
import os
import tracemalloc
import warnings
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt import _transport as transport
from distrt.checkpoint._documents import encode_document
from tests.layouts import RANK, WORLD, P, S, make

PLAIN = {
    "nothing": None,
    "flags": [True, False],
    "integers": (0, -1, 2**53, -(10**5000)),
    "floats": [0.1, -0.0, 1.0, 5e-324, math.inf, -math.inf, math.nan],
    "text": ["", 'é "\n\\', "\udc80"],
    "bytes": b"\0\xff",
    "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: "none", 2.5: "float"},
    "ordered": OrderedDict(b=[], a=()),
    "numpy": [np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**63), np.True_],
    "size": flow.Size([2, 3]),
    "like a tag": {"tensor": {"name": "x"}},
}


def exactly(value):
    """Something that is equal only for values of the same types, order and contents."""
    if isinstance(value, flow.Tensor):
        return type(value), value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), hex(value) if type(value) is int else repr(value)


def from_all_ranks(value):
    return transport.current.gather_objects(
        transport.world_group(), transport.CollectiveDescriptor("test"), value
    )


def on_rank_0(work):
    """Runs `work` while the other ranks wait, and gives all of them its result."""
    flow.comm.barrier()
    return from_all_ranks(work() if RANK == 0 else None)[0]


@contextlib.contextmanager
def same_error(kind, match):
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert len(set(from_all_ranks((type(caught.value), str(caught.value))))) == 1


@contextlib.contextmanager
def warnings_of(texts):
    """The block gives exactly one warning for each of `texts`, which points at the test."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    caught = [warning for warning in caught if warning.category is UserWarning]
    assert len(caught) == len(texts), [str(warning.message) for warning in caught]
    for warning, text in zip(caught, texts, strict=True):
        assert text in str(warning.message)
        assert "tests/checkpoint/test_" in warning.filename


def numbered(number):
    values = np.full((WORLD, 300), float(number))
    return {"a": make(values, S(0)), "sum": make(values, P), "number": number}


def number_in(folder):
    state = flow.checkpoint.load(folder, numbered(-1))
    assert exactly(state) == exactly(numbered(state["number"]))
    return state["number"]


def failing(function, rank, after=0):
    """On `rank`, the os function reports a full disk once it has been called `after` times."""
    real, left = getattr(os, function), iter(range(after))

    def call(*arguments):
        if rank == RANK and next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    return mock.patch.object(os, function, call)


def names_in(folder):
    return on_rank_0(lambda: sorted(path.name for path in folder.iterdir()))


def shard_files(folder):
    return [folder / name for name in names_in(folder) if name.endswith(".shard")]


def read_members(folder):
    members = json.loads((folder / "index.json").read_text())
    return {key: members[key] for key in members if key not in ("format", "version", "checksum")}


def write_members(folder, members):
    """With a checksum that is right, as someone who means harm would."""
    (folder / "index.json").write_text(encode_document("distrt-checkpoint", members))


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Holder:
    """A user's class with state."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = dict(values)
