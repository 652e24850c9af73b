"""What the losses promise beyond their values: layouts, transfers and errors."""

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import (
    WORLD,
    B,
    P,
    S,
    assert_same_on_all_ranks,
    make,
    placements,
    sbps,
    transfers,
)

F = flow.nn.functional


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("labels", "weight", "mean"),
    [
        ([0, 1, 2, 3], [1.0, 1.0, 3.0, 3.0], 3.75),
        ([0, -100, 2, 3], None, 10 / 3),
        ([-100, -100, 2, 3], None, 4.5),
    ],
)
def test_a_mean_over_a_split_batch_is_weighted_in_one_transfer(labels, weight, mean):
    scores = make(-np.diag(np.float32([1, 2, 3, 6])), S(0), requires_grad=True)
    with transfers() as moved:
        loss = F.nll_loss(scores, make(labels, S(0)), weight and make(weight, B))
        loss.backward()
    assert [(each.kind, each.nbytes) for each in moved] == [("all_reduce", 8)] * (WORLD > 1)
    assert loss.item() == pytest.approx(mean)


@pytest.mark.mpi
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_reduced_loss_is_broadcast(reduction):
    for placement in placements():
        for sbp in sbps(2, placement):
            x = make(np.full((5, 3), 0.25, np.float32), sbp, placement)
            labels = make([0, 1, 2, 0, 1], (S(0),) * len(sbp), placement)
            functions = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div]
            functions += [F.binary_cross_entropy, F.binary_cross_entropy_with_logits]
            calls = [(function, x, x) for function in [*functions, F.cross_entropy]]
            calls += [(F.nll_loss, x, labels), (F.cross_entropy, x, labels)]
            for function, *tensors in [*calls, (F.margin_ranking_loss, x, x, x)]:
                loss = function(*tensors, reduction=reduction)
                assert (loss.placement, loss.sbp) == (placement, (B,) * len(sbp)), function


@pytest.mark.mpi
def test_sequences_on_an_uneven_batch_keep_their_classes_innermost():
    logits = make(normal(5, 7, 11), S(0), requires_grad=True)
    labels = make(np.arange(35).reshape(5, 7) % 11, S(0))
    with transfers() as moved:
        scores = logits.transpose(1, 2)
        (grad,) = flow.autograd.grad(F.cross_entropy(scores, labels), scores)
    assert [each.nbytes for each in moved] == [8] * (WORLD > 1)
    assert grad.transpose(1, 2).is_contiguous()
    assert grad._data.transpose(0, 2, 1).flags.c_contiguous


@pytest.mark.mpi
@pytest.mark.parametrize("label_sbp", [B, P, S(0)], ids=str)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "none"}], ids=str)
def test_with_split_classes_only_values_per_sample_move(label_sbp, options):
    samples, classes = 6, 1001
    values, labels = normal(samples, classes), np.array([0, 1000, 500, -100, 333, 7])
    logits = make(values, S(1), requires_grad=True)
    with transfers() as moved:
        F.cross_entropy(logits, make(labels, label_sbp), **options).sum().backward()
    # The largest is one float32 maximum from each rank, or the int64 labels.
    assert all(each.nbytes <= samples * max(4 * WORLD, 8) for each in moved), moved
    assert len(moved) <= 7
    expected = torch.tensor(values, requires_grad=True)
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels), **options).sum().backward()
    np.testing.assert_allclose(logits.grad.numpy(), expected.grad, atol=1e-6)


@pytest.mark.mpi
def test_sequences_with_a_split_vocabulary_do_not_move():
    for placement in placements():
        *data, _ = (S(0),) * placement.ranks.ndim
        logits = make(normal(3, 2, 1001), (*data, S(2)), placement, requires_grad=True)
        labels = make(np.arange(6).reshape(3, 2) * 200, (*data, B), placement)
        weight = make(np.abs(normal(1001)), (B,) * placement.ranks.ndim, placement)
        with transfers() as moved, flow.autocast("cpu"):
            F.cross_entropy(logits.transpose(1, 2), labels, weight, label_smoothing=0.1).backward()
        assert all(each.nbytes <= 6 * 4 * WORLD for each in moved), moved


@pytest.mark.mpi
def test_probabilities_of_split_classes_do_not_move():
    logits = make(normal(6, 1001), S(1), requires_grad=True)
    with transfers() as moved:
        F.cross_entropy(logits, make(np.abs(normal(6, 1001)), S(1))).backward()
    assert all(each.nbytes <= 6 * 4 * WORLD for each in moved), moved


@pytest.mark.mpi
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_an_error_on_every_rank(function, label):
    for placement in placements():
        axes = placement.ranks.ndim
        for scores_sbp, labels_sbp in [(S(0), S(0)), (S(1), S(0)), (B, B), (B, P)]:
            scores = make(normal(5, 3), (scores_sbp,) * axes, placement)
            labels = make([0, 1, -100, 2, label], (labels_sbp,) * axes, placement)
            with pytest.raises(IndexError, match=f"target {label} is out of bounds") as error:
                function(scores, labels)
            assert_same_on_all_ranks(str(error.value))


@pytest.mark.mpi
@pytest.mark.parametrize("bad", [1.5, -0.5, float("nan")])
def test_a_probability_out_of_range_is_an_error_on_every_rank(bad):
    good, wrong = make([0.5, 0.5, 0.5], S(0)), make([0.5, 0.5, bad], S(0))
    for arguments in [(good, wrong), (wrong, good)]:
        with pytest.raises(RuntimeError, match="from 0 to 1"):
            F.binary_cross_entropy(*arguments)


def test_binary_cross_entropy_refuses_autocast():
    with flow.autocast("cpu"), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(flow.ones(2), flow.ones(2))


def labels(m, *shape):
    return m.zeros(shape, dtype=m.int64)


BAD_CALLS = {
    "reduction": lambda m, f, x: f.mse_loss(x, x, reduction="max"),
    "batchmean": lambda m, f, x: f.l1_loss(x, x, reduction="batchmean"),
    "batch": lambda m, f, x: f.cross_entropy(x, labels(m, 3)),
    "spatial": lambda m, f, x: f.cross_entropy(m.ones(2, 3, 4), labels(m, 2, 5)),
    "float labels": lambda m, f, x: f.cross_entropy(x, m.zeros(2)),
    "int32 labels": lambda m, f, x: f.nll_loss(x, labels(m, 2).int()),
    "integer probabilities": lambda m, f, x: f.cross_entropy(x, labels(m, 2, 3)),
    "integer logits": lambda m, f, x: f.cross_entropy(x.long(), labels(m, 2)),
    "ignored probabilities": lambda m, f, x: f.cross_entropy(x, x, ignore_index=1),
    "smoothing": lambda m, f, x: f.cross_entropy(x, labels(m, 2), label_smoothing=1.5),
    "weight shape": lambda m, f, x: f.cross_entropy(x, labels(m, 2), m.ones(2)),
    "weight dtype": lambda m, f, x: f.nll_loss(x, labels(m, 2), m.ones(3).double()),
    "weight gradient": lambda m, f, x: f.nll_loss(x, labels(m, 2), m.ones(3).requires_grad_()),
    "no classes": lambda m, f, x: f.nll_loss(m.ones(()), labels(m)),
    "shapes": lambda m, f, x: f.kl_div(x, m.ones(4)),
    "element weights": lambda m, f, x: f.mse_loss(x, x, weight=m.ones(3)),
    "binary target": lambda m, f, x: f.binary_cross_entropy(x, m.ones(3)),
    "logits target": lambda m, f, x: f.binary_cross_entropy_with_logits(x, m.ones(3)),
    "binary weight": lambda m, f, x: f.binary_cross_entropy(x, x, m.ones(2, 2, 3)),
    "beta": lambda m, f, x: f.smooth_l1_loss(x, x, beta=-1.0),
    "delta": lambda m, f, x: f.huber_loss(x, x, delta=0.0),
    "ranks": lambda m, f, x: f.margin_ranking_loss(x, x, m.ones(3)),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_bad_input_raises_what_pytorch_raises(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call(torch, torch.nn.functional, torch.ones(2, 3))
    with pytest.raises(expected.type, match=r"^\w+_(loss|entropy|div|logits): "):
        call(flow, F, flow.ones(2, 3))


def test_broadcasting_a_target_warns():
    with pytest.warns(UserWarning, match=r"\(2,\) is not the input's \(2, 1\)"):
        assert F.mse_loss(flow.tensor([[1.0], [3.0]]), flow.tensor([1.0, 3.0])).item() == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"size_average": False}, 4), ({"reduce": False}, [1, 3]), ({"reduce": True}, 2)],
)
def test_the_older_flags_choose_the_reduction(flags, expected):
    with pytest.warns(UserWarning, match="deprecated"):
        assert F.l1_loss(flow.tensor([1.0, 3.0]), flow.zeros(2), **flags).tolist() == expected


def module_cases(m):
    x, y = m.tensor(normal(5, 3)), m.tensor(normal(3, 5).T / 2 + 1).sigmoid()
    weight, classes, nn = m.tensor([0.5, 1.0, 2.0]), m.tensor([0, 1, 2, 2, 0]), m.nn
    return [
        (nn.NLLLoss(weight, ignore_index=1), x, classes),
        (nn.CrossEntropyLoss(weight, ignore_index=0, label_smoothing=0.2), x, classes),
        (nn.BCELoss(weight, reduction="sum"), x.sigmoid(), y),
        (nn.BCEWithLogitsLoss(weight, pos_weight=weight + 1), x, y),
        (nn.MSELoss(reduction="none"), x, y),
        (nn.L1Loss(reduction="sum"), x, y),
        (nn.SmoothL1Loss(beta=0.5), x, y),
        (nn.HuberLoss("sum", 0.5), x, y),
        (nn.KLDivLoss(reduction="batchmean", log_target=True), x, y),
        (nn.MarginRankingLoss(0.5, reduction="sum"), x, y, x.sign()),
    ]


def test_the_modules_pass_their_options_on():
    for (ours, *inputs), (theirs, *same) in zip(*map(module_cases, (flow, torch)), strict=True):
        np.testing.assert_allclose(ours(*inputs).numpy(), theirs(*same), rtol=1e-5, err_msg=ours)
        assert list(ours.state_dict()) == list(theirs.state_dict())


def test_cross_entropy_keeps_the_logits_for_backward_and_notices_a_write():
    x, labels = flow.zeros(1, 2, requires_grad=True), flow.tensor([0])
    logits = x * 1
    losses = [flow.nn.functional.cross_entropy(each, labels) for each in (logits, logits.clone())]
    logits.zero_()
    with pytest.raises(RuntimeError, match="clone the tensor before writing"):
        losses[0].backward()
    losses[1].backward()
    assert x.grad.tolist() == [[-0.5, 0.5]]
