"""The parts of distrt whose transfers the user has asked for, by calling them or turning them on.

A name is that of a package, module, class or function below `distrt`. It covers all that runs
inside, down to the next module's `forward`, node of the tape or line of the user's.
"""

from __future__ import annotations

from typing import NamedTuple


class Request(NamedTuple):
    reason: str
    #: Replaces the names of the ops inside.
    op: str = ""


_STAGES = "a pipeline moves batches, results, gradients and shared parameters between its stages"
_ZERO = Request("ZeRO gives each rank its shard", "enable_zero")
_LOADED = Request("loaded values go to the ranks that hold them", "load_state_dict")
_STATISTICS = Request("batch norm's statistics are those of the whole batch", "batch_norm")
SUMMED = "each rank has a partial sum of a gradient, and they are added up"

REQUESTS = {
    "_core.distributed.local_global": Request("the program changes the layout"),
    "_distribute": Request("the program distributes a tensor or a module", "distribute"),
    "_ops.layout_copies.placed": Request("a tensor is copied into another layout"),
    "_ops.creation.data": Request("a tensor is copied into another layout"),
    "_core.tensor.host.whole_value": Request("reading a value gives every rank all of it"),
    "_ops.losses.reduction": Request("the ranks' losses are added up to one number"),
    "_ops.spatial.batch_statistics.split_moments": _STATISTICS,
    "_ops.spatial.batch_statistics.over_all_ranks": _STATISTICS,
    "_ops.total_norm": Request("the gradients' norm needs every rank's share"),
    "amp._grad_scaler.GradScaler.unscale_": Request("the ranks agree on whether any overflowed"),
    "nn._relayout": Request("the program changes a module's layout"),
    "nn._state_dict": _LOADED,
    "optim._optimizer.Optimizer.load_state_dict": _LOADED,
    "checkpoint": Request("saving or loading brings the values to where they are needed"),
    "utils.data": Request("the ranks' samples are joined into one batch", "DataLoader"),
    "nn.parallel._zero": _ZERO,
    "nn._sharding": _ZERO,
    "optim._shards": Request("under ZeRO each rank steps its share, and all get the rest", "step"),
    "nn.parallel._pipeline": Request(_STAGES, "Pipeline"),
    "nn._graph_stages": Request(_STAGES, "set_stage"),
    "_graph.replay.micro_batches": Request(
        "a batch is cut into micro-batches, or joined", "nn.Graph"
    ),
    "_graph.replay.gradients.GradientAccumulator": Request(
        "a parameter's gradients are added up", "backward"
    ),
    "_graph.record.recorder.Recorder.add": Request(SUMMED, "backward"),
}

#: The tape's nodes for explicit moves, which are known by name if nothing watched the forward pass.
EXPLICIT_NODES = frozenset({"to_global", "to_local", "distribute", "Pipeline", "set_stage"})

IN_BACKWARD = frozenset(
    {
        "_core.autograd.engine",
        "_core.distributed.buckets",
        "_graph.replay.gradients.GradientAccumulator",
        "nn.parallel._pipeline._Sums",
    }
)
