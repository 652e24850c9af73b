"""`flow.placement` and `flow.sbp`: construction, errors and value semantics."""

import copy
import pickle

import numpy as np
import pytest

import distrt as flow
from tests.layouts import B, P, S


@pytest.fixture(autouse=True)
def _four_ranks(world_of):
    world_of(4)


@pytest.mark.parametrize("ranks", [[2, 0, 1], (0, 1, 2), range(3), np.arange(3, dtype=np.int32)])
def test_one_axis_is_sorted_however_it_is_written(ranks):
    placement = flow.placement("cpu", ranks)
    assert placement == flow.placement(type="cpu", ranks=[0, 1, 2])
    assert placement.ranks.dtype == np.int64
    assert placement.ranks.tolist() == [0, 1, 2]


def test_a_mesh_keeps_its_arrangement():
    assert flow.placement("cpu", [[3, 1], [0, 2]]).ranks.tolist() == [[3, 1], [0, 2]]
    assert flow.placement("cpu", [[0, 1], [2, 3]]) != flow.placement("cpu", [0, 1, 2, 3])


def test_a_placement_is_an_immutable_value():
    placement = flow.placement("cuda", 1)
    placement.ranks[0] = 3
    assert placement.ranks.tolist() == [1]
    with pytest.raises(AttributeError):
        placement.type = "cpu"
    assert {placement: 1}[pickle.loads(pickle.dumps(placement))] == 1
    assert placement != flow.placement("cpu", 1)
    assert flow.placement.all("cpu") == flow.env.all_device_placement("cpu")
    assert flow.placement.all("cpu").ranks.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("ranks", "error", "message"),
    [
        ([0, 1, 1], ValueError, "rank 1 appears twice"),
        ([0, -1], ValueError, "no rank -1"),
        ([[0, 1], [2, 4]], ValueError, "no rank 4"),
        ([[0, 1], [2]], ValueError, "ragged"),
        ([], ValueError, "empty"),
        ([0.5], TypeError, "integers"),
    ],
)
def test_bad_ranks(ranks, error, message):
    with pytest.raises(error, match=message):
        flow.placement("cpu", ranks)


def test_bad_type():
    with pytest.raises(ValueError, match="'gpu'"):
        flow.placement("gpu", [0])


@pytest.mark.parametrize("sbp", [B, P, S(0), S(3)])
def test_an_sbp_is_one_object(sbp):
    assert isinstance(sbp, flow.sbp.sbp)
    assert sbp() is sbp
    assert copy.deepcopy(sbp) is sbp
    assert pickle.loads(pickle.dumps(sbp)) is sbp


def test_split_takes_any_non_negative_integer():
    assert S(np.int64(1)) is S(1) != S(0)
    with pytest.raises(ValueError, match="-1"):
        S(-1)
