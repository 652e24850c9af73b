"""Trains a GPT in one parallel mode, to be planned; or in many, measuring each for comparison.

python modes.py MODE, or mpiexec -n N python modes.py --measure FOLDER MODE...
A mode is a way to split, with "-graph" after it for an nn.Graph.
"""

import gc
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np

import distrt as flow
from distrt import nn

B, S0, S1 = flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(1)
VOCABULARY, LENGTH, WIDTH, HEADS, BATCH, MICRO_BATCHES = 515, 48, 128, 4, 8, 3


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Experts(nn.Module):
    """In place of a block's MLP. Tokens take turns among the experts, as a plan assumes."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(flow.randn(4, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        tokens, count = x.flatten(0, 1), BATCH * LENGTH
        with flow.utils.global_view.global_mode(True, x.placement, B):
            order = (flow.arange(2 * count) % 4).argsort()
            offs = flow.arange(1, 5, dtype=flow.int32) * (count // 2)
        rows = nn.functional.grouped_mm(tokens[order // 2], self.weight, offs=offs)
        rows = flow.empty_like(rows).index_copy_(0, order, rows)
        return rows.view(BATCH, LENGTH, 2, WIDTH).sum(2)


class Train(nn.Graph):
    def __init__(self, stages, optimizer, placements):
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.add_optimizer(optimizer)
        for number, placement in enumerate(placements):
            stages[number].to(nn.graph.GraphModule).set_stage(number, placement)
            self.config.set_gradient_accumulation_steps(MICRO_BATCHES)

    def build(self, x, targets):
        for stage in self.stages:
            x = stage(x)
        loss = loss_of(x, targets)
        loss.backward()
        return loss


def make_step(mode):
    split, _, graph = mode.partition("-")
    ranks = np.arange(flow.env.get_world_size())
    everywhere = flow.placement("cpu", ranks.reshape(2, -1) if split == "both" else ranks)
    layers = {"pipeline": len(ranks), "pipeline+data": 2}.get(split, 1)
    model = flow.models.GPT(VOCABULARY, LENGTH, WIDTH, layers, HEADS, dropout=0.1)
    stages, placements = [model], []
    sbp = {"tensor": [B], "both": [S0, B], "sequence": [S1], "pipeline": [B]}.get(split, [S0])
    if split.startswith("pipeline"):
        placements = [flow.placement("cpu", row) for row in ranks.reshape(layers, -1)]
        stages = model.pipeline_stages(placements)
    elif split == "ddp":
        stages = [nn.parallel.DistributedDataParallel(model)]
    elif split == "experts":
        model.blocks[0].mlp = Experts()
        flow.distribute(model, everywhere, {"*.mlp.weight": S0})
    else:
        is_split = split in ("tensor", "both")
        flow.distribute(model, everywhere, model.tensor_parallel_sbp(len(sbp)) if is_split else {})
    optimizer = flow.optim.AdamW(model.parameters())
    if split.startswith("zero"):
        nn.parallel.enable_zero(model, optimizer, stage=int(split[-1]))
    train = Train(stages, optimizer, placements) if graph else None
    pipeline = (
        nn.parallel.Pipeline(stages, loss_of, MICRO_BATCHES) if placements and not graph else None
    )

    def tokens(placement):
        if split == "ddp":
            return flow.randint(VOCABULARY, (BATCH // len(ranks), LENGTH))
        return flow.randint(VOCABULARY, (BATCH, LENGTH), placement=placement, sbp=sbp)

    def step():
        x, targets = (tokens((placements or [everywhere])[end]) for end in (0, -1))
        if train is not None:
            return train(x, targets).sum().item()
        optimizer.zero_grad()
        if pipeline is not None:
            loss = pipeline.step(x, targets)
        else:
            loss = loss_of(stages[0](x), targets)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def array_bytes():
    """NumPy reports its arrays' data to tracemalloc, in a domain of their own."""
    traces = tracemalloc._get_traces()
    return sum(trace[1] for trace in traces if trace[0] == np.lib.tracemalloc_domain)


def measure(mode):
    gc.collect()
    gc.freeze()
    step = make_step(mode)
    step()
    # Compiling a kernel leaves garbage, which must not be freed while the peak is measured.
    gc.collect()
    objects = tracemalloc.get_traced_memory()[0]
    objects -= array_bytes()
    tracemalloc.reset_peak()
    with flow.debug.trace() as trace:
        step()
    peak = tracemalloc.get_traced_memory()[1] - objects
    transfers = [[event.lineno, event.op, event.kind, event.nbytes] for event in trace.events]
    return {"peak": peak, "transfers": transfers}


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        # Loading the tuned kernels takes many times as long under tracemalloc.
        make_step(sys.argv[3])()
        # Once for all, since the transport keeps its buffers from mode to mode.
        tracemalloc.start()
        results = {mode: measure(mode) for mode in sys.argv[3:]}
        Path(sys.argv[2], f"{flow.env.get_rank()}.json").write_text(json.dumps(results))
    else:
        step = make_step(sys.argv[1])
        while True:
            step()
