"""The device table, the costs, the clock and the grouping of ranks."""

import time

import numpy as np
import pytest

import distrt as flow
from distrt._backends import cpu_backend
from distrt._backends.plans import forget_plans
from distrt._layout.layout import global_layout
from distrt._layout.spec import make_spec
from distrt._layout.world import world
from distrt._planning import costs
from distrt._planning.clock import Clock, SyncPoint, waiting_times
from distrt._planning.devices import PlanError, find_hardware, hardware_for
from distrt._planning.rank_groups import MOST_RUNS, group_ranks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_table_changes_single_values(tmp_path, encoding):
    path = tmp_path / "devices.toml"
    path.write_bytes("# Büro\r\n[H100]\r\nmemory_gib = 94\r\n".encode(encoding))
    hardware = find_hardware("h100", path)
    assert (hardware.memory_bytes, hardware.half_tflops) == (94 * 2**30, 989)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "describes no device"),
        (b"[h100]\nmemory_gib = 80 GB", "not valid TOML.*line 2"),
        (b"[h100]\nmemory_gib = '80'", r"\[h100\], memory_gib must be a number"),
        (b"[h100]\nmemory_gib = true", "must be a number"),
        (b"[h100]\nmemory_gib = nan", "above 0"),
        (b"[h100]\nmemory_gb_per_s = 0", "above 0"),
        (b"[h100]\nefficiency = 70", "at most 1"),
        (b"[h100]\nkernel_latency_us = -1", "0 or more"),
        (b"[h100]\ngpu = 'no'", "true or false"),
        (b"[h100]\ndefault = 1", "default must be true or false"),
        (b"[h100]\nattention_efficiency = 2", "attention_efficiency must be .* at most 1"),
        (b"[h100]\ndispatch_us = -1", "0 or more"),
        (b"[h100]\ngpus_per_node = 2.5", "whole number"),
        (b"[h100]\ngpus_per_node = 0", "above 0"),
        (b"[h100]\nmemory_gb = 80", "Write memory_gib"),
        (b"memory_gib = 80", "heading"),
        (b"[h100]\n[H100]", "twice"),
        (b"[new]\nmemory_gib = 80", r"\[new\] lacks float32_tflops"),
        (b"# B\xfcro", "UTF-8"),
        (None, "cannot read"),
    ],
)
def test_bad_tables(tmp_path, content, message):
    path = tmp_path / "devices.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(PlanError, match=message):
        find_hardware("h100", path)


@pytest.mark.parametrize(
    ("gpu", "entry"),
    [
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA RTX A1000", "h100"),
        (None, "h100"),
    ],
)
def test_a_gpu_gets_the_built_in_entry_of_its_name(gpu, entry):
    assert hardware_for("cuda", gpu).name == entry


@pytest.mark.parametrize(
    ("defaults", "planned", "on_an_l40s"),
    [
        ([], "h100", "l40s"),
        (["cpu"], "cpu", "l40s"),
        (["a100", "cpu"], "a100", "a100"),
        (["l40s", "h200"], "h200", "l40s"),
    ],
)
def test_a_tables_default_devices(tmp_path, monkeypatch, defaults, planned, on_an_l40s):
    path = tmp_path / "devices.toml"
    path.write_text("[b200]\n" + "".join(f"[{name}]\ndefault = true\n" for name in defaults))
    monkeypatch.setenv("DISTRT_DEVICES", str(path))
    assert (find_hardware(None).name, find_hardware("B200").name) == (planned, "b200")
    assert hardware_for("cuda", "NVIDIA L40S").name == on_an_l40s
    assert hardware_for("cpu").default == ("cpu" in defaults)
    path.unlink()
    with pytest.raises(PlanError, match=r"DISTRT_DEVICES names .*devices\.toml"):
        hardware_for("cpu")


def test_the_flops_of_products_and_convolutions(monkeypatch):
    def ones(*shape):
        return flow.ones(*shape, requires_grad=True)

    def count(backend, op, ctx):
        counted.append(costs.flops(op, ctx))

    counted, functional = [], flow.nn.functional
    forget_plans()
    monkeypatch.setattr(type(cpu_backend), "tuned_kernel", count)
    functional.linear(ones(2, 3, 37), ones(7, 37)).sum().backward()
    functional.conv2d(ones(2, 3, 9, 11), ones(6, 3, 3, 2), stride=2).sum().backward()
    functional.conv_transpose2d(ones(2, 5, 3, 4), ones(5, 7, 2, 3)).sum().backward()
    forget_plans()
    product, convolution, transposed = 6 * 37 * 7, 2 * 6 * 4 * 5 * 18, 2 * 5 * 12 * 42
    assert sum(counted) == 3 * 2 * (product + convolution + transposed)


def test_background_transfers_hide_behind_compute_and_share_the_links():
    clock = Clock()
    clock.compute(1)
    started = time.perf_counter()
    clock.compute(3)
    clock.transfer(2, started)
    assert clock.now == 4
    clock.transfer(2, started)
    assert clock.now == 5
    clock.transfer(2)
    assert (clock.now, clock.computing) == (7, 4)


def test_a_cpus_cores_are_busy_with_a_transfer_but_not_with_its_time_on_the_network():
    def load(device, gpus_per_node):
        return costs.collective_load(
            find_hardware(device), "all_reduce", (0, 1), 0, gpus_per_node, 1e9
        )

    inside, between = load("cpu", 2), load("cpu", 1)
    assert inside.seconds == inside.occupied == between.occupied < between.seconds / 5
    assert load("h100", 2).occupied == 0

    clock, started = Clock(), time.perf_counter()
    clock.compute(3)
    clock.transfer(2, started, occupied=0.5)
    assert clock.now == 3.5
    clock.transfer(2, occupied=0.5)
    assert clock.now == 5.5


def test_ranks_wait_for_the_last_to_arrive():
    first = [SyncPoint("a", 1), SyncPoint("a", 5)]
    second = [SyncPoint("a", 3), SyncPoint("a", 4), SyncPoint("own", 9)]
    assert waiting_times([first, second]) == [2, 3]


def test_sync_points_in_opposite_orders_end():
    first, second = [SyncPoint("a", 1), SyncPoint("b", 2)], [SyncPoint("b", 3), SyncPoint("a", 4)]
    assert waiting_times([first, second]) == [1, 0]


def grouping(monkeypatch, size, *tensors, gpus_per_node=8):
    monkeypatch.setattr(world, "size", size)
    specs = [
        make_spec(shape, flow.float32, global_layout(flow.placement("cpu", ranks), sbp))
        for shape, ranks, sbp in tensors
    ]
    return group_ranks([spec.layout.placement for spec in specs], specs, size, gpus_per_node), specs


def test_groups_have_equal_shards(monkeypatch):
    split = flow.sbp.split(0)
    found, (spec,) = grouping(monkeypatch, 6, ((9,), np.arange(6).reshape(2, 3), (split, split)))
    lengths = [[len(spec.layout.box((9,), rank)[0]) for rank in group] for group in found.groups]
    assert lengths == [[2, 2, 2], [1, 1, 1]] and not found.is_coarse


def test_a_row_that_spans_two_nodes_is_a_group(monkeypatch):
    mesh = ((), np.arange(12).reshape(4, 3), (flow.sbp.broadcast,) * 2)
    assert grouping(monkeypatch, 12, mesh)[0].groups[1] == [6, 7, 8]


@pytest.mark.parametrize(("mesh", "followers"), [([[0], [1]], {1: 0}), ([[1], [0]], {})])
def test_a_rank_follows_only_one_with_larger_shards(monkeypatch, mesh, followers):
    found, _ = grouping(monkeypatch, 2, ((3,), mesh, (flow.sbp.split(0), flow.sbp.broadcast)))
    assert (found.groups, found.followers) == ([[0], [1]], followers)


def test_the_number_of_runs_is_bounded(monkeypatch):
    split = (flow.sbp.split(0),)
    found, _ = grouping(monkeypatch, 16, *[((n,), range(16), split) for n in range(1, 16)])
    assert len(found.groups) == 4 and found.is_coarse
    assert sorted(rank for group in found.groups for rank in group) == list(range(16))

    found, _ = grouping(monkeypatch, 40, *[((4,), [rank], split) for rank in range(40)])
    assert len(found.groups) == MOST_RUNS and found.groups[-1] == [39]
    assert found.left_out == list(range(MOST_RUNS - 1, 39))
