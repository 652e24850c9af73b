"""The job that search.py plans: one workload under autocast, in a given or a searched layout."""

import argparse
import time
from typing import Any

from layout_models import WORKLOADS, Layout, training_step

import distrt as flow
from distrt.utils.global_view import global_mode

parser = argparse.ArgumentParser()
parser.add_argument("workload", choices=WORKLOADS)
parser.add_argument("size")
choice = parser.add_mutually_exclusive_group(required=True)
choice.add_argument("--layout", type=int, nargs=3, help="tensor ranks, ZeRO stage, recompute")
choice.add_argument("--search", type=int, metavar="BYTES")
options = parser.parse_args()

workload, ranks = WORKLOADS[options.workload], flow.placement.all("cuda")
sizes = workload.sizes[options.size]
if options.size == "7b":
    sizes = sizes._replace(batch=sizes.batch * flow.env.get_world_size() // 512)
with global_mode(True, ranks, flow.sbp.split(0)):
    model, batch = workload.model(sizes), workload.batch(sizes)


def loss_fn(*arguments: Any) -> flow.Tensor:
    with flow.autocast("cuda", flow.bfloat16):
        return workload.loss_fn(*arguments)


if options.layout:
    tensor_ranks, stage, recompute = options.layout
    layout = Layout(tensor_ranks or None, stage, bool(recompute))
else:
    start = time.perf_counter()
    layout = flow.auto.search(model, loss_fn, batch, ranks, memory=options.search)
    print(f"{layout}\nThe search took {time.perf_counter() - start:.1f} s.")
step = training_step(workload._replace(loss_fn=loss_fn), model, batch, layout, "cuda")
del batch
while True:
    step()
