"""Pickles name the classes and functions in them, so those may not move. Never remake the file."""

import pickle
from pathlib import Path

import pytest

import distrt as flow


def test_a_stored_pickle_opens():
    saved = pickle.loads((Path(__file__).parent / "36a8304" / "tensors.pickle").read_bytes())
    first = flow.placement("cpu", [0])
    assert (saved["local"].dtype, saved["local"].tolist()) == (flow.bfloat16, [1.5, -2])
    assert (saved["global"].placement, saved["global"].tolist()) == (first, [0, 1, 2])
    assert saved["names"] == (first, flow.sbp.partial_sum, flow.int16, flow.device(1), (2, 3))

    model, optimizer = saved["model"], saved["optimizer"]
    output = model(flow.ones(1, 2))
    assert output.tolist() == [pytest.approx([3, 7], abs=1e-3)]
    output.sum().backward()
    optimizer.step()
    assert model[0].bias.tolist() == pytest.approx([-0.5, -0.5], abs=1e-3)
