"""`flow.debug.trace` lists every transfer once, at its line and with its reason."""

import contextlib
import linecache
import time
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt import _transport as transport
from distrt import nn
from distrt._core.distributed import buckets
from distrt._core.trace.origins import tracking
from distrt.debug._report import Key, Totals, render
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, only_on, transfers

VALUES = np.arange(48, dtype=np.float32).reshape(6, 8) / 48


def code_of(event):
    assert event.filename == __file__
    return linecache.getline(event.filename, event.lineno).strip()


def facts(trace):
    return [(event.kind, event.op, event.explicit, code_of(event)) for event in trace.events]


def on_several(events):
    return events if WORLD > 1 else []


def model_on(placement, sbp=B):
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    return flow.distribute(model, placement, sbp) if placement else model


class Train(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        scores = self.model(x).cumsum(0)
        loss = nn.functional.mse_loss(scores, x)
        loss.backward()
        return loss


@pytest.mark.mpi
def test_events_name_the_line_the_op_and_the_reason():
    x, w = make(VALUES, S(1)), make(VALUES.T, S(0))
    with flow.debug.trace() as outer:
        y = (x @ w).relu()
        with flow.debug.trace() as inner:
            x.to_global(sbp=S(0))
        y.to_global(sbp=S(1))
        x.softmax(1)
        x.numpy()
    x.numpy()
    assert facts(outer) == on_several(
        [
            ("all_reduce", "relu", False, "y = (x @ w).relu()"),
            ("all_to_all", "to_global", True, "x.to_global(sbp=S(0))"),
            ("all_gather", "softmax", False, "x.softmax(1)"),
            ("all_reduce", "softmax", False, "x.softmax(1)"),
            ("all_gather", "numpy", True, "x.numpy()"),
        ]
    )
    assert inner.events == outer.events[1:2]
    assert not tracking.listeners and not tracking.count
    if WORLD == 1:
        assert outer.report() == "Rank 0 of 1: no transfers"
        return
    first, second, third = outer.events[:3]
    assert (first.nbytes, first.source.sbp, first.target.sbp) == (6 * 6 * 4, (P,), (B,))
    assert (second.nbytes, second.ranks) == (VALUES.nbytes, tuple(range(WORLD)))
    assert first.reason == "a partial sum must be added up before relu"
    assert third.reason == "softmax needs dimension 1 whole, but it is split"
    assert 0 <= first.waited <= first.blocked == first.duration
    report = outer.report()
    assert report.index("x.numpy()") < report.index(".relu()")
    assert "! implicit all_reduce for relu" in report and "- all_gather for numpy" in report


@pytest.mark.mpi
@only_on(2, 4)
def test_backward_is_attributed_to_the_forward_line():
    bias, weight = make(VALUES[0], B, requires_grad=True), make(VALUES.T, B, requires_grad=True)
    model, x = model_on(everywhere()), make(VALUES, S(0))
    with flow.debug.trace() as t:
        shifted = make(VALUES, S(1)) + bias
        shifted.sum().backward()
        product = x @ weight
        product.sum().backward()
        product = x @ weight
        (product.sum() + model(x).sum()).backward()
    assert facts(t) == [
        ("all_gather", "backward", False, "shifted = make(VALUES, S(1)) + bias"),
        ("all_reduce", "backward", True, "product = x @ weight"),
        ("all_reduce", "backward", True, "(product.sum() + model(x).sum()).backward()"),
    ]
    assert all(event.in_backward for event in t.events)
    assert t.events[2].nbytes == VALUES.nbytes + 2 * 4 * (64 + 8)

    with flow.debug.trace() as t:
        model_on(everywhere(), {"0.weight": S(1)})(make(VALUES, S(1)))
    assert [event.module for event in t.events if not event.explicit] == ["Sequential.1"]


@pytest.mark.mpi
@only_on(2)
def test_one_rank_alone_may_trace_and_sees_how_long_it_waited():
    x = make(VALUES, P)
    t = flow.debug.trace()
    with t if RANK == 0 else contextlib.nullcontext():
        flow.comm.barrier()
        time.sleep(0.05 * RANK)
        np.testing.assert_allclose(x.relu().numpy(), VALUES, atol=1e-5)
    if RANK == 0:
        (event,) = t.events
        assert 0 < event.waited <= event.duration and "relu" in t.report()


@pytest.mark.mpi
@only_on(2)
def test_a_replay_goes_back_to_build():
    x = make(VALUES, S(0))
    model = model_on(everywhere())
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=0.1))
    with flow.debug.trace() as first:
        graph(x)
    assert "Not counted" in first.report()
    model = model_on(everywhere())
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=0.1))
    graph(x)
    with flow.debug.trace() as later:
        graph(x)
    assert facts(later) == facts(first)
    assert {(e.op, e.in_backward, code_of(e)) for e in later.events} >= {
        ("cumsum", False, "scores = self.model(x).cumsum(0)"),
        ("mse_loss", False, "loss = nn.functional.mse_loss(scores, x)"),
        ("backward", True, "scores = self.model(x).cumsum(0)"),
    }


@pytest.mark.mpi
@only_on(2)
def test_a_replay_of_ddp_goes_back_to_build():
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(8))
    graph, x = Train(model, flow.optim.SGD(model.parameters(), lr=0.1)), flow.tensor(VALUES)
    graph(x)
    with flow.debug.trace() as t:
        graph(x)
    line = "scores = self.model(x).cumsum(0)"
    op = "DistributedDataParallel"
    assert facts(t) == [("broadcast", op, True, line), ("all_reduce", op, True, line)]


def zero_step(stage):
    model = model_on(everywhere())
    optimizer = flow.optim.AdamW(model.parameters())
    nn.parallel.enable_zero(model, optimizer, stage)
    scaler, x = flow.amp.GradScaler("cpu"), make(VALUES, S(0))
    scaler.scale(nn.functional.mse_loss(model(x), x)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)


def ddp_step():
    model = nn.parallel.DistributedDataParallel(model_on(None))
    model(flow.ones(2, 8)).sum().backward()


def pipeline_step():
    stages = [model_on(flow.placement("cpu", [rank])) for rank in (0, WORLD - 1)]
    x = make(VALUES, S(0))
    nn.parallel.Pipeline(stages, nn.MSELoss(), micro_batches=2).step(x, x).item()


def buckets_in_the_background():
    with mock.patch.object(buckets, "BUCKET_BYTES", 200):
        model_on(everywhere())(make(VALUES, S(0))).sum().backward()


def uneven_pieces():
    piece = flow.ones(3 * RANK + 1, requires_grad=True)
    piece.to_global(everywhere(), S(0)).sum().backward()


def loading():
    samples = [flow.ones(length) for length in range(1, 7)]
    list(flow.utils.data.DataLoader(samples, 6, collate_fn=flow.cat, placement=everywhere()))


def local_calls():
    one, each = flow.ones(2), [flow.ones(2) for _ in range(WORLD)]
    flow.comm.all_reduce(one)
    flow.comm.reduce(one, 0)
    flow.comm.broadcast(one, 0)
    flow.comm.all_gather(each, one)
    flow.comm.gather(one, each)
    flow.comm.scatter(one, each)
    flow.comm.reduce_scatter(one, each)
    flow.comm.all_to_all(each, each)
    flow.comm.all_gather_into_tensor(flow.ones(WORLD, 2), one)
    flow.comm.reduce_scatter_tensor(one, flow.ones(WORLD, 2))


@pytest.mark.mpi
@only_on(1, 2, 3)
@pytest.mark.parametrize(
    "work",
    [
        *(pytest.param(lambda n=n: zero_step(n), id=f"zero_{n}") for n in (1, 2, 3)),
        *(ddp_step, pipeline_step, buckets_in_the_background, uneven_pieces, loading, local_calls),
    ],
)
def test_what_the_user_turns_on_is_asked_for_and_listed_once(work):
    broadcast = mock.patch.object(transport.current, "broadcast", wraps=transport.current.broadcast)
    with (
        transfers() as seen,
        broadcast as broadcasts,
        flow.debug.no_implicit_transfers(),
        flow.debug.trace() as t,
    ):
        work()
    data = [each for each in seen if "the verdicts" not in each.description]
    assert len(t.events) == len(data) + broadcasts.call_count * (WORLD > 1)
    assert bool(t.events) == (WORLD > 1)
    assert all(
        event.explicit and event.reason and event.op and code_of(event) for event in t.events
    )
    assert max(map(len, t.report().splitlines())) <= 100


@pytest.mark.mpi
@only_on(3)
def test_only_those_who_move_data_have_an_event():
    x = make(VALUES, S(0), flow.placement("cpu", [0, 2]))
    with flow.debug.trace() as t:
        x.to_global(sbp=B).to_global(flow.placement("cpu", [2]), B)
    assert [event.ranks for event in t.events] == [(0, 2)] * (RANK != 1)
    with flow.debug.trace() as t:
        if RANK == 0:
            flow.comm.send(flow.ones(5), 1)
        elif RANK == 1:
            flow.comm.recv(0)
    expected = [[("send", 20, (0, 1))], [("recv", 20, (0, 1))], []][RANK]
    assert [(event.kind, event.nbytes, event.ranks) for event in t.events] == expected


def test_a_report_ranks_lines_and_merges_layers():
    def key(lineno, module):
        return Key(
            "a.py", lineno, module, "relu", "all_reduce", "P -> B", "why " * 40, *[False] * 4
        )

    rows = {
        key(1, ""): Totals(1, 1500, 2.0, 0.0),
        key(2, "Net.blocks.0"): Totals(1, 1024, 0.001, 0.0),
        key(2, "Net.blocks.1"): Totals(1, 1024, 0.001, 0.001),
    }
    lines = render(rows).splitlines()
    assert lines[0] == "3 transfers of 3.5 KiB in 2.00 s. Implicit (!): 3, of 3.5 KiB."
    assert lines[4].split() == ["2.0", "KiB", "2.00", "ms", "1.00", "ms", "2", "a.py:2"]
    assert lines[6].strip() == "in Net.blocks.*"
    assert max(map(len, lines)) <= 100
