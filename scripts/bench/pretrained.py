"""A rank's peak memory while `load_pretrained` fills a model from the meta device, under ZeRO-3.

    distrt run -n 4 scripts/bench/pretrained.py [MODEL]

The figure is the growth of the process's resident memory, which counts the mapped pages of the
files too. It starts before `from_torch`, so it covers `distribute` and `enable_zero`.
"""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from pathlib import Path

import torch
from harness import COMM, Targets, describe_machine, say
from transformers import AutoConfig, AutoModelForCausalLM

import distrt as flow

MIB = 2**20


def resident_bytes(field: str) -> int:
    """A figure of Linux's: "VmRSS" is the present one, and "VmHWM" the peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> int:
    parser = argparse.ArgumentParser(description="Peak memory while loading a pretrained model.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(name)
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    importlib.import_module("distrt._torch")

    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model = flow.distribute(flow.from_torch(empty), flow.placement.all("cpu"))
    flow.nn.parallel.enable_zero(model, None, stage=3)
    model.load_pretrained(name)
    peak = resident_bytes("VmHWM") - before

    shards = sum(each.to_local().nbytes for each in model.parameters())
    sizes = [each.nbytes for each in model.parameters()]
    say(f"{describe_machine()}\n{name}: {sum(sizes) / MIB:.0f} MiB of float32\n")
    targets = Targets()
    for rank, (own, found) in enumerate(COMM.allgather((shards, peak))):
        figure = f"peak {found / MIB:.0f} MiB, of which its shards are {own / MIB:.0f} MiB"
        limit = own + max(sizes)
        targets.check(f"rank {rank}", figure, f"at most {limit / MIB:.0f}", found <= limit)
    return 0 if targets.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
