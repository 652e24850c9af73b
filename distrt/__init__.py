"""Global tensors across MPI ranks: `import distrt as flow`."""

# ruff: noqa: F401, F403
# Each op family names its public functions in its own `__all__`.

from distrt import (
    _compat,
    _public_names,
    _startup,
    amp,
    auto,
    autograd,
    backends,
    checkpoint,
    comm,
    cuda,
    debug,
    env,
    linalg,
    models,
    nn,
    optim,
    sbp,
    special,
    testing,
    utils,
)
from distrt._backends.cpu.threads import get_num_threads, set_num_threads
from distrt._core.distributed.local_global import (
    global_to_global,
    local_to_global,
    to_global,
    to_local,
)
from distrt._core.random import Generator
from distrt._core.tensor import Tensor
from distrt._distribute import *
from distrt._layout.device import Device as device
from distrt._layout.dtypes import DType as dtype
from distrt._layout.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
)
from distrt._layout.dtypes import bool_ as bool
from distrt._layout.placement import Placement as placement
from distrt._layout.spec import Size
from distrt._ops import tuned_kernels as _tuned_kernels
from distrt._ops.activations import (
    celu,
    celu_,
    hardshrink,
    prelu,
    selu,
    selu_,
    threshold,
    threshold_,
)
from distrt._ops.complex_numbers import missing_attribute as __getattr__
from distrt._ops.conversion import *
from distrt._ops.creation import *
from distrt._ops.custom import *
from distrt._ops.elementwise import *
from distrt._ops.in_place import *
from distrt._ops.indexing import *
from distrt._ops.interop import *
from distrt._ops.memory_formats import MemoryFormat as memory_format
from distrt._ops.memory_formats import contiguous_format, preserve_format
from distrt._ops.metadata import *
from distrt._ops.normalization import *
from distrt._ops.normalization.weight_norm import _weight_norm, norm_except_dim
from distrt._ops.products import *
from distrt._ops.recurrent import *
from distrt._ops.recurrent.packing import _pack_padded_sequence, _pad_packed_sequence
from distrt._ops.reductions import *
from distrt._ops.shaping import *
from distrt._ops.spatial import (
    adaptive_avg_pool1d,
    avg_pool1d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    group_norm,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from distrt._transport import DivergenceError
from distrt.amp._autocast import autocast, get_autocast_dtype, is_autocast_enabled
from distrt.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from distrt.backends._precision import get_float32_matmul_precision, set_float32_matmul_precision
from distrt.checkpoint._single_file import load, save
from distrt.utils.tensor import from_torch, to_torch

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64

_compat.add_old_paths()
_startup.start()
_public_names.publish(__name__)
