"""The search under `distrt plan`, against layouts written by hand."""

import json
import re

import pytest

from tests.jobs import ROOT, run_job

BENCH = ROOT / "scripts" / "bench"


def plan(source, ranks, *args):
    source = f"import sys; sys.path.insert(0, {str(BENCH)!r})\n{source}"
    job = run_job(source, ranks, launcher="plan", args=args, timeout=300)
    assert job.returncode == 0, job.output
    return json.loads(job.stdout), job.stderr


@pytest.mark.parametrize(
    ("name", "layout"), [("mlp", (4, 3, 1)), ("experts", (2, 0, 0)), ("llama", (8, 3, 1))]
)
def test_it_is_no_slower_in_the_memory_of_a_layout_by_hand(name, layout):
    source = (BENCH / "search_job.py").read_text()
    by_hand, _ = plan(source, 16, name, "tiny", "--layout", *layout)
    chosen, printed = plan(source, 16, name, "tiny", "--search", by_hand["peak_bytes"])
    assert chosen["peak_bytes"] <= by_hand["peak_bytes"]
    assert chosen["estimated_step_seconds"] <= by_hand["estimated_step_seconds"] * (1 + 1e-9)
    assert f"{chosen['estimated_step_seconds'] * 1e3:.2f} ms" in printed


LARGE = """
import torch
import distrt as flow

with torch.device("meta"):
    layers = [torch.nn.Linear(8192, 8192) for _ in range(8)]
model = flow.from_torch(torch.nn.Sequential(*layers))
x = flow.zeros(1 << 16, 8192)
strategy = flow.auto.search(
    model, lambda model, x: model(x).sum(), (x,), flow.placement.all("cuda"), memory=2**30
)
print("peak", strategy.peak_bytes)
optimizer = flow.optim.AdamW(model.parameters())
strategy.apply(model, optimizer)
for parameter in model.parameters():
    flow.nn.init.zeros_(parameter)
x = flow.zeros(x.shape, placement=strategy.placement, sbp=strategy.batch_sbp)
while True:
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


def test_a_model_without_values_gets_the_peak_that_was_planned():
    found, printed = plan(LARGE, 64)
    assert found["peak_bytes"] == int(re.search(r"peak (\d+)", printed)[1])
    assert found["startup_peak_bytes"] <= 2**30


CONVOLUTIONS = """
import sys
import distrt as flow
from distrt import nn

model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1))
for width in (64, 128, 256):
    model.extend([nn.BatchNorm2d(width), nn.ReLU(True), nn.Conv2d(width, 2 * width, 3, 2, 1)])
model.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(8192, 1000)])
x, gpus = flow.zeros(504, 3, 64, 64), flow.placement.all("cuda")
strategy = flow.auto.Strategy(gpus, (flow.sbp.split(0),))
if memory := int(sys.argv[1]):
    strategy = flow.auto.search(model, lambda model, x: model(x).sum(), (x,), gpus, memory=memory)
optimizer = flow.optim.AdamW(strategy.apply(model).parameters())
x = flow.zeros(x.shape, placement=strategy.placement, sbp=strategy.batch_sbp)
while True:
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


def test_the_buffers_of_zero_do_not_rule_out_plain_data_parallelism():
    by_hand, _ = plan(CONVOLUTIONS, 12, 0)
    chosen, _ = plan(CONVOLUTIONS, 12, by_hand["peak_bytes"])
    assert chosen["estimated_step_seconds"] <= by_hand["estimated_step_seconds"]


BLOCKS = """
import distrt as flow
from distrt import nn

def block():
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

def loss_fn(model, x):
    with flow.autocast("cuda", flow.bfloat16):
        return model(x).sum()

model = nn.Sequential(nn.Linear(16, 1024), *(block() for _ in range(12)))
x, gpus = flow.ones(16384, 16), flow.placement.all("cuda")
strategy = flow.auto.search(model, loss_fn, (x,), gpus, memory=400 * 2**20)
assert strategy.zero_stage == 3 and "1" in strategy.recompute, strategy
assert "0" not in strategy.recompute, strategy
"""


def test_a_module_is_not_recomputed_for_the_casts_that_zero_prefetches_during_it():
    plan(BLOCKS, 8)
