"""Trains a GPT of 7 billion parameters on random tokens. It is an example for `distrt plan`.

distrt plan -n 512 scripts/examples/large_gpt.py --parallel zero+tensor
"""

import argparse

import numpy as np

import distrt as flow
from distrt import nn
from distrt.utils.global_view import global_mode

VOCABULARY, LENGTH, WAYS = 50304, 2048, 8
B, S0 = flow.sbp.broadcast, flow.sbp.split(0)

parser = argparse.ArgumentParser(description="Train a large GPT on a multiple of 8 ranks.")
parser.add_argument("--parallel", choices=["zero", "zero+tensor", "pipeline"], default="zero")
mode = parser.parse_args().parallel


def loss_of(logits: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


ranks = np.arange(flow.env.get_world_size())
mesh = flow.placement("cuda", ranks.reshape(-1, WAYS) if mode == "zero+tensor" else ranks)
by_rows = [S0, B][: mesh.ranks.ndim]
with global_mode(True, mesh, by_rows):
    model = flow.models.GPT(VOCABULARY, LENGTH, width=4096, layers=34, heads=32, dropout=0)

pipeline = None
if mode == "pipeline":
    placements = [flow.placement("cuda", row) for row in ranks.reshape(WAYS, -1)]
    pipeline = nn.parallel.Pipeline(model.pipeline_stages(placements), loss_of, micro_batches=WAYS)
elif mode == "zero+tensor":
    flow.distribute(model, mesh, model.tensor_parallel_sbp(2))
optimizer = flow.optim.AdamW(model.parameters())
nn.parallel.enable_zero(model, optimizer, stage=1 if pipeline else 3)

for step in range(1000):
    tokens = flow.randint(VOCABULARY, (len(ranks), LENGTH + 1), placement=mesh, sbp=by_rows)
    optimizer.zero_grad()
    with flow.autocast("cuda", dtype=flow.bfloat16):
        if pipeline:
            loss = pipeline.step(tokens[:, :-1], tokens[:, 1:])
        else:
            loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if flow.env.get_rank() == 0:
        print(f"step {step} loss {loss.item():.4f}")
