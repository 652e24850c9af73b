"""The process that finds one contender's peak memory. It imports only that side's library."""

from __future__ import annotations

import json
import sys
from typing import Any

from speed import work
from speed.resident import peak_resident_bytes
from speed.work import Case

#: The first step makes the momentum and records a graph, so the second is the first ordinary one.
_STEPS = 2


def main(case: dict[str, Any], mode: str, device: str) -> None:
    row = Case(**case)
    if mode in work.PEERS:
        import torch

        from speed import peers

        imports = peak_resident_bytes()
        torch.set_num_threads(row.threads)
        step = peers.step(row, mode, device)
    else:
        import distrt as flow
        from speed import ours

        imports = peak_resident_bytes()
        flow.set_num_threads(row.threads)
        step = ours.step(row, mode, device, ours.new_model(row.model, row.dropout))
    for _ in range(work.GPU_WARM_UP_STEPS if device == "cuda" else _STEPS):
        step().item()
    if device == "cuda":
        # What the pool has taken from the GPU counts, since no other process can have that.
        cuda = sys.modules["torch" if mode in work.PEERS else "distrt"].cuda
        peak = {"bytes": cuda.max_memory_reserved(), "bytes_in_use": cuda.max_memory_allocated()}
    else:
        peak = {"bytes": peak_resident_bytes() - imports, "bytes_of_imports": imports}
    print(json.dumps(peak))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
