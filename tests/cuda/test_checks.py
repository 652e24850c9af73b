"""Index and label checks on a GPU, which wait for nothing and raise at the next value read."""

import numpy as np
import pytest

import distrt as flow
from distrt._backends import backend_for
from distrt._core.dispatch import deferred_errors
from distrt._core.state import override
from distrt.nn import functional as F
from tests.cuda.tuned import watching
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, placements

pytestmark = pytest.mark.mpi


def lookup(ids, sbp=B, placement=None):
    placement = placement or everywhere("cuda")
    axes = placement.ranks.ndim
    table = make(np.arange(8.0).reshape(4, 2), (B,) * axes, placement)
    return F.embedding(make(ids, (sbp,) * axes, placement), table)


@pytest.mark.parametrize("sbp", [B, S(0), P])
@pytest.mark.parametrize(("ids", "named"), [([0, 9, 1, 7, -3], 9), ([0, 1, -1, 2, -6], -6)])
def test_every_rank_raises_once_at_its_next_read(cuda, sbp, ids, named):
    for placement in placements("cuda"):
        rows = lookup(ids, sbp, placement)
        with pytest.raises(IndexError, match=f"index {named} is out of range for a table of 4"):
            rows.numpy()
        assert lookup([3], sbp, placement).tolist() == [[6, 7]]


def test_the_first_of_two_failures_is_named(cuda):
    flow.ones(3, device="cuda")[flow.tensor([5], device="cuda")]
    quotient = flow.tensor([4], device="cuda") // flow.tensor([0], device="cuda")
    with pytest.raises(IndexError, match="index 5"):
        quotient.cpu()
    with pytest.raises(RuntimeError, match="divided by 0"):
        (quotient // flow.tensor([0], device="cuda")).item()


def test_allowed_values_pass_unchanged(cuda):
    labels = flow.tensor([[2, 0], [-100, 0], [1, 0]], device="cuda")[:, 0]
    logits = flow.arange(9.0).reshape(3, 3).sin()
    loss = F.cross_entropy(logits.cuda(), labels)
    assert loss.item() == pytest.approx(F.cross_entropy(logits, labels.cpu()).item())
    picked = logits.cuda()[flow.tensor([-3, 2], device="cuda", dtype=flow.int32)]
    assert picked.tolist() == logits[[-3, 2]].tolist()


@pytest.mark.nvidia
def test_a_check_is_one_kernel(cuda):
    ids = np.arange(3000) % 4
    ids[[7, 2999]] = 11, 12
    with watching("checks") as calls:
        rows = lookup(ids)
    assert calls == ["check_bounds"]
    with pytest.raises(IndexError, match="index 12"):
        rows.numpy()
    np.testing.assert_array_equal(rows.numpy()[:, 0], np.where(ids < 4, 2 * ids, 0))


def test_reading_the_host_does_not_wait_for_the_gpu(cuda):
    rows = lookup([4])
    assert flow.ones(1).item() == 1
    with pytest.raises(IndexError):
        rows.tolist()


class Halving(flow.optim.Optimizer):
    @flow.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter /= 2


def test_steps_apply_nothing_until_the_error_is_raised(cuda):
    weight = make(np.ones((4, 3), "float32"), S(0), everywhere("cuda")).requires_grad_()
    optimizer = flow.optim.SGD([weight], lr=1, weight_decay=0.5)

    def backward(labels):
        optimizer.zero_grad()
        F.cross_entropy(weight, make(labels, S(0), everywhere("cuda"))).backward()

    for labels in ([0, 1, 2, 3], [0, 1, 2, 2]):
        backward(labels)
        optimizer.step()
    with pytest.raises(IndexError, match="3"):
        Halving([weight], {}).step()
    assert weight.tolist() == [[1] * 3] * 4
    backward([0, 1, 2, 2])
    optimizer.step()
    assert weight.numpy().max() < 1


def test_a_save_raises_and_writes_nothing(cuda, tmp_path):
    rows = lookup([4] * WORLD, S(0))
    with pytest.raises(IndexError, match="index 4"):
        flow.checkpoint.save(tmp_path / "saved", {"rows": rows})
    assert not (tmp_path / "saved").exists()


@pytest.mark.mpi(min_size=2)
def test_a_rank_that_alone_catches_the_error_does_not_go_on_unnoticed(cuda, monkeypatch):
    monkeypatch.setattr(deferred_errors._registry, "buffers", {})
    total = lookup([4] * WORLD, S(0)).sum().to_global(sbp=B)
    if RANK == 0:
        with pytest.raises(IndexError):
            total.item()
    with pytest.raises(flow.DivergenceError):
        lookup([0] * WORLD, S(0))


def test_deferred_checks_on_the_host_are_shared_once():
    with override(defers_checks=True):
        lookup([0, 1, 2, 5], S(0), everywhere())
    noted = deferred_errors.error_buffer(backend_for(flow.device("cpu")))
    noted.share()
    with pytest.raises(IndexError, match="index 5"):
        noted.raise_pending()
