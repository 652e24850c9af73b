"""Every public op has a row in the table, or is named here with the place where it is tested."""

import inspect

import distrt as flow
from tests.ops.row import all_rows

#: Functions that compute no tensor from tensors, or that PyTorch does not have.
ELSEWHERE = {
    "amp/test_autocast.py": "get_autocast_dtype is_autocast_enabled",
    "backends/test_settings.py": "get_float32_matmul_precision set_float32_matmul_precision",
    "checkpoint/": "load save",
    "core/test_autograd.py": (
        "backward is_grad_enabled register_hook register_post_accumulate_grad_hook "
        "requires_grad_ retain_grad"
    ),
    "core/test_local_global.py": (
        "global_to_global item local_to_global numpy to_global to_local tolist"
    ),
    "cuda/": "cuda is_pinned pin_memory",
    "launch/test_threads.py": "get_num_threads set_num_threads",
    "nn/": "distribute",
    "ops/test_custom_op.py": "custom_op",
    "ops/test_default_dtype.py": "get_default_dtype set_default_dtype",
    "ops/test_interop.py": "data_ptr from_dlpack from_numpy",
    "ops/test_random.py": "get_rng_state initial_seed manual_seed seed set_rng_state",
    "torch_bridge/": "from_torch to_torch",
}


def public_ops():
    owners = (flow, flow.Tensor, flow.nn.functional)
    members = (member for owner in owners for member in vars(owner).items())
    return {
        name
        for name, value in members
        if not name.startswith("_") and callable(value) and not inspect.isclass(value)
    }


def test_every_public_op_has_a_row():
    covered = set().union(*(row.covers for row in all_rows()))
    elsewhere = {name for names in ELSEWHERE.values() for name in names.split()}
    assert public_ops() - covered == elsewhere
