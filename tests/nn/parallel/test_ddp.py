"""DistributedDataParallel against one PyTorch process that sees every rank's batch."""

import contextlib
import copy
import functools
import pickle
import tracemalloc

import pytest
import torch

import distrt as flow
from distrt._core.distributed import buckets
from tests.graph.graphs import graph_of
from tests.layouts import RANK, WORLD, B, assert_same_on_all_ranks, everywhere, transfers
from tests.nn.parallel.replicas import (
    DDP,
    SMALL,
    assert_alike,
    batch,
    pair,
    reference_backward,
    rotating,
)

pytestmark = pytest.mark.mpi
any_buckets = pytest.mark.parametrize("cap", [None, SMALL])


@any_buckets
@pytest.mark.parametrize("path_of", [lambda rank: "abcd", rotating], ids=["same", "different"])
@pytest.mark.parametrize("mode", ["eager", "zeroed", "graph", "accumulating graph"])
def test_training(cap, path_of, mode):
    model, reference = pair(bucket_cap_mb=cap)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    optimizer = flow.optim.SGD(model.parameters(), **options)
    theirs = torch.optim.SGD(reference.parameters(), **options)

    def backward(x):
        model(x, path_of(RANK)).backward()

    graph = graph_of(backward, model, optimizer=optimizer)
    graph.config.set_gradient_accumulation_steps(2 if mode == "accumulating graph" else 1)
    for step in range(3):
        theirs.zero_grad()
        reference_backward(reference, step, path_of)
        theirs.step()
        if "graph" in mode:
            graph(batch(flow, step))
        else:
            optimizer.zero_grad(set_to_none=mode == "eager")
            backward(batch(flow, step))
            assert_alike(model, reference)
            optimizer.step()
    assert_alike(model, reference, "data")


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("dtype", [flow.float32, flow.float16, flow.bfloat16])
def test_each_rank_uses_its_own_head(dtype):
    heads = DDP(flow.nn.ParameterList(flow.ones(1, dtype=dtype) for _ in range(3)))
    (heads[RANK % 2] * WORLD * [1, 2, 0, 0][RANK]).sum().backward()
    assert [head.grad and head.grad.item() for head in heads] == [1, 2, None]


@any_buckets
def test_accumulation(cap):
    model, reference = pair(bucket_cap_mb=cap)
    with transfers() as moved, model.no_sync():
        for _ in range(RANK + 1):
            (model(batch(flow, 0), "c" if RANK == 0 else "a") / (RANK + 1)).backward()
    assert not moved
    reference_backward(reference, 0, lambda rank: "c" if rank == 0 else "a")
    held = model.gain.grad
    for step in (1, 2):
        model(batch(flow, step), rotating(RANK)).backward()
        reference_backward(reference, step, rotating)
        assert_alike(model, reference)
    assert model.gain.grad is held


def scaling():
    """A model whose local gradient is 2, 4, ... by rank, a function for its loss, and the mean."""
    model = DDP(flow.nn.Linear(1, 1, bias=False))

    def loss(syncs):
        with contextlib.nullcontext() if syncs else model.no_sync():
            return model(flow.full((1,), 2 * RANK + 2.0)).sum()

    return model, loss, WORLD + 1


@pytest.mark.parametrize("how", ["plain", "inputs", "in no_sync", "recomputed"])
@pytest.mark.parametrize("syncs", [(True, False), (False, True), (False, False, True, False)])
def test_the_forward_pass_that_made_a_graph_decides_whether_it_averages(syncs, how):
    model, loss, mean = scaling()
    recomputed = functools.partial(flow.utils.checkpoint.checkpoint, loss)
    losses = list(map(recomputed if how == "recomputed" else loss, syncs))
    for each, averages in zip(losses, syncs, strict=True):
        model.zero_grad()
        with model.no_sync() if how == "in no_sync" else contextlib.nullcontext():
            # The second term is made outside any forward pass, and so decides nothing.
            (each + model.weight.sum()).backward(inputs=model.weight if how == "inputs" else None)
        assert model.weight.grad.item() == pytest.approx(1 + (mean if averages else 2 * RANK + 2))


@pytest.mark.parametrize("syncs", [(True, False), (False, True)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_one_forward_pass_outside_no_sync_is_enough_to_average(syncs, is_nested):
    model, loss, mean = scaling()
    early = flow.zeros((), requires_grad=True) * 1
    first, second = map(loss, syncs)
    if is_nested:
        early.register_hook(lambda grad: second.backward())
    (first + (early if is_nested else second)).backward()
    assert model.weight.grad.item() == pytest.approx(2 * mean)


@pytest.mark.parametrize("in_graph", [False, True])
def test_require_backward_grad_sync_acts_as_no_sync(in_graph):
    model, loss, mean = scaling()
    with model.no_sync():
        assert not model.require_backward_grad_sync

    def backward():
        loss(True).backward()

    step = graph_of(backward, model) if in_graph else backward
    for syncs, expected in [(False, 2 * RANK + 2), (True, 2 * mean)]:
        model.require_backward_grad_sync = syncs
        step()
        assert model.weight.grad.item() == pytest.approx(expected)


def test_a_gradient_that_is_still_held_is_not_overwritten():
    model, _ = pair()
    model(batch(flow, 0)).backward()
    held, values = model.gain.grad, model.gain.grad.tolist()
    model.zero_grad()
    model(batch(flow, 1)).backward()
    assert held.tolist() == values != model.gain.grad.tolist()


def test_parameters_that_are_frozen_unfrozen_cast_or_replaced_later():
    model, reference = pair(bucket_cap_mb=SMALL)
    changes = [
        lambda net: net.layers["b"].requires_grad_(False),
        lambda net: net.requires_grad_(True).gain.requires_grad_(False),
        lambda net: net.float(),
        lambda net: net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True),
    ]
    for step, change in enumerate(changes):
        for net in (model, reference):
            change(net)
            net.zero_grad()
        model(batch(flow, step)).backward()
        reference_backward(reference, step)
        assert_alike(model, reference)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_several_modules_in_one_pass_in_any_order(duplicate):
    first = DDP(flow.nn.Linear(1, 1), bucket_cap_mb=1e-9)
    second = duplicate(first)
    x = flow.full((1,), RANK + 1.0)
    uses = [(first, x), (second, 10 * x)]
    sum(model(value) for model, value in uses[:: -1 if RANK % 2 else 1]).backward()
    mean = (WORLD + 1) / 2
    assert first.weight.grad.item() == pytest.approx(mean)
    assert second.weight.grad.item() == pytest.approx(10 * mean)


def test_hooks_see_the_local_gradient_and_then_the_mean_and_may_communicate():
    model, seen = DDP(flow.nn.Linear(1, 1), bucket_cap_mb=1e-9), []
    model.weight.register_hook(lambda grad: (seen.append(grad.item()), flow.comm.barrier())[1])
    model.weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.item()))
    model(flow.full((1,), RANK + 1.0)).backward()
    assert seen == pytest.approx([RANK + 1, (WORLD + 1) / 2])


@any_buckets
def test_a_backward_pass_inside_another(cap):
    model, reference = pair(bucket_cap_mb=cap)
    x = batch(flow, 0).requires_grad_()
    inner = model(batch(flow, 1), "ab")
    x.register_hook(lambda grad: inner.backward())
    model(x * 1).backward()
    reference_backward(reference, 0)
    reference_backward(reference, 1, lambda rank: "ab")
    assert_alike(model, reference)


def test_create_graph_still_averages():
    model, reference = pair()
    model(batch(flow, 0)).backward(create_graph=True)
    reference_backward(reference, 0)
    assert_alike(model, reference)


def test_an_exception_that_all_ranks_catch_at_different_points():
    model, reference = pair(bucket_cap_mb=SMALL)
    for name in ("dcba"[RANK], "b"):
        with (
            model.layers[name].bias.register_hook(lambda grad: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(batch(flow, 0)).backward()
    model.zero_grad()
    model(batch(flow, 1)).backward()
    reference_backward(reference, 1)
    assert_alike(model, reference)


def normalising(**options):
    net = flow.nn.Sequential(flow.nn.BatchNorm1d(3, momentum=0.5))
    net.register_buffer("mask", flow.tensor([RANK == 0]).expand(3))
    return DDP(net, **options)


@pytest.mark.parametrize("in_graph", [False, True])
def test_buffers_come_from_rank_0_and_batch_norm_stays_per_rank(in_graph, monkeypatch):
    model, calls = normalising(), []
    real = flow._transport.current.broadcast
    monkeypatch.setattr(flow._transport.current, "broadcast", lambda *a: calls.append(real(*a)))
    run = graph_of(model, model) if in_graph else model
    # The second batch has another size on rank 0 alone, which then records again.
    run(flow.full((2, 3), RANK + 4.0))
    out = run(flow.full((3 if RANK == 0 else 2, 3), RANK + 4.0))
    assert out.abs().max().item() < 1e-3
    assert model[0].running_mean.tolist() == [1 + (RANK + 4) / 2] * 3
    assert model.mask.tolist() == [True] * 3
    assert len(calls) == (2 if WORLD > 1 else 0)


def test_nothing_is_broadcast_if_so_asked():
    net = flow.nn.BatchNorm1d(3)
    flow.nn.init.constant_(net.weight, RANK)
    net.running_mean.fill_(RANK)
    model = DDP(net, broadcast_buffers=False, broadcast_parameters=False)
    model(flow.full((2, 3), float(RANK)))
    assert net.weight.tolist() == pytest.approx(net.running_mean.tolist()) == [RANK] * 3


def test_one_rank_may_evaluate_copy_and_save_alone():
    model = normalising()
    if RANK == 0:
        with flow.no_grad():
            model(batch(flow, 0))
        model.eval()(batch(flow, 0))
        copy.deepcopy(model).load_state_dict(model.train().state_dict())
    (model(batch(flow, 0)) * batch(flow, 1)).sum().backward()
    assert_same_on_all_ranks(model[0].weight.grad.tolist())


def test_the_module_shows_through():
    model, reference = pair(
        device_ids=[0], find_unused_parameters=True, static_graph=True, bucket_size=3
    )
    net, calls = model.module, []
    assert model.layers is net.layers and model.gain is net.gain
    assert list(model.state_dict()) == list(reference.state_dict())
    parent = flow.nn.Sequential(model)
    assert list(parent.state_dict()) == [f"0.{key}" for key in reference.state_dict()]
    parent.load_state_dict({key: value * 0 for key, value in parent.state_dict().items()})
    assert net.gain.tolist() == [0, 0, 0]
    model.note = "kept"
    assert (net.note, parent.eval().training, net.layers.training) == ("kept", False, False)
    assert model.to(flow.float16) is model and net.gain.dtype is flow.float16
    model.register_forward_hook(lambda *_: calls.append(1))
    model(batch(flow, 0).half())
    assert calls == [1]
    assert copy.copy(model).module is net is not copy.deepcopy(model).module


@pytest.mark.mpi(min_size=2)
def test_a_bucket_keeps_each_parameters_order_of_dimensions():
    net = flow.nn.Module()
    net.weight = flow.nn.Parameter(flow.ones(2, 3, 4).permute(1, 2, 0))
    factor = flow.arange(24.0).reshape(3, 4, 2)
    (DDP(net).weight * factor * WORLD * (RANK == 0)).sum().backward()
    assert net.weight.grad.stride() == net.weight.stride()
    assert net.weight.grad.tolist() == factor.tolist()


def test_global_parameters_are_refused():
    with pytest.raises(RuntimeError, match="weight is a global tensor"):
        DDP(flow.nn.Linear(2, 2).to_global(everywhere(), B))


@pytest.mark.mpi(min_size=2)
def test_modules_that_differ_raise_on_every_rank():
    with pytest.raises(RuntimeError, match=r"rank 0 has weight.*\(1, 2\).* rank 1 has .*\(2, 2\)"):
        DDP(flow.nn.Linear(2, RANK + 1))
    model, reference = pair(bucket_cap_mb=SMALL)
    model.layers["b"].requires_grad_(RANK == 0)
    with pytest.raises(flow.DivergenceError, match="averaging 8 gradients"):
        model(batch(flow, 0)).backward()
    model.requires_grad_().zero_grad()
    model(batch(flow, 1)).backward()
    reference_backward(reference, 1)
    assert_alike(model, reference)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_backward_pass_holds_about_one_copy_of_the_gradients(monkeypatch, is_global):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 18)
    net = flow.nn.Sequential(*(flow.nn.Linear(256, 256, bias=False) for _ in range(24)))
    x = flow.ones(2, 256)
    if is_global:
        net, x = net.to_global(everywhere(), B), x.to_global(everywhere(), flow.sbp.split(0))
    model = net if is_global else DDP(net)
    model(x).sum().backward()
    model.zero_grad()
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        model(x).sum().backward()
        assert tracemalloc.get_traced_memory()[1] < (24 + 5) << 18
