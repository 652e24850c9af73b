"""Planning and running one node of cuDNN's graph API.

This drives the frontend's C++ graph, which takes a flat array of addresses. The Python class around
it inspects every buffer on every call, which costs more than a small convolution does.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Backend
from distrt._backends.cuda.arrays import empty_channels_last
from distrt._backends.cuda.copies import channels_last
from distrt._backends.cuda.switches import report_missing, settings
from distrt._backends.plans import plan_cache

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext

#: What cuDNN assumes of every address.
ALIGNMENT = 16
FLOAT32 = np.dtype(np.float32)

#: cuDNN opens these by their bare names, which finds a wheel's copy only if it is already loaded.
#: Without NVRTC it declines all attention.
_LIBRARIES = ("cudart", "nvrtc", "cublasLt", "cudnn")
_OLDEST_FRONTEND = (1, 28)
_OLDEST_CUDNN = 90500
_DATA_TYPES = {
    "float16": "HALF",
    "bfloat16": "BFLOAT16",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int32": "INT32",
}
#: A plan's workspace may be this large, or twice the size of its operands.
_WORKSPACE_BYTES = 256 << 20
_TIMED_PLANS = 10
_TIMED_RUNS = 3

#: cuDNN often declines a problem, so its reasons are logged at the level INFO, not warned of.
log = logging.getLogger(__name__)


class Operand(NamedTuple):
    dims: tuple[int, ...]
    #: In elements.
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Problem(NamedTuple):
    """Everything that a plan depends on, apart from the settings."""

    #: The name of the graph method that adds the node, such as "conv_fprop".
    node: str
    #: By keyword. A float is passed by value, and a repeated keyword gets a tuple.
    inputs: tuple[tuple[str, Operand | float], ...]
    outputs: tuple[Operand, ...]
    options: tuple[tuple[str, Any], ...] = ()


class Choice(NamedTuple):
    """Which of the engines that solve a problem is wanted."""

    tensor_cores: bool = True
    deterministic: bool = False
    timed: bool = False


def nhwc(shape: Sequence[int], dtype: np.dtype[Any]) -> Operand:
    _, channels, height, width = shape
    return Operand(tuple(shape), (height * width * channels, 1, width * channels, channels), dtype)


def packed(shard: Array) -> Array:
    """An (N, C, ...) shard with its channels innermost and an aligned address."""
    shard = channels_last(shard)
    if shard.data.ptr % ALIGNMENT == 0:
        return shard
    copy = empty_channels_last(shard.shape, shard.dtype)
    copy[...] = shard
    return copy


def import_frontend() -> Any:
    """The module `cudnn`, if it and the library are recent enough."""
    for name in _LIBRARIES:
        with contextlib.suppress(Exception):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            load_nvidia_dynamic_lib(name)
    import cudnn

    if tuple(map(int, cudnn.__version__.split(".")[:2])) < _OLDEST_FRONTEND:
        raise RuntimeError(f"nvidia-cudnn-frontend {cudnn.__version__} is older than 1.28")
    if not hasattr(cudnn._pybind_module.backend_graph, "_execute_with_raw_ptrs"):
        raise RuntimeError(f"nvidia-cudnn-frontend {cudnn.__version__} is unknown; 1.28 works")
    if (version := cudnn.backend_version()) < _OLDEST_CUDNN:
        raise RuntimeError(f"its version {version} is older than 9.5")
    return cudnn


class Library:
    """cuDNN on the current GPU."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.frontend = import_frontend()
        self.handle = self.frontend.create_handle()
        #: The handle holds the stream, and each thread has its own current one.
        self.lock = threading.Lock()


@plan_cache(64)
def _library(backend: Backend) -> Library | None:
    try:
        return Library(backend.xp)
    except Exception as error:
        report_missing(
            "cuDNN",
            error,
            "convolution and attention are slower. It needs the packages nvidia-cudnn-frontend "
            "1.28 and nvidia-cudnn-cu13 or nvidia-cudnn-cu12",
        )
        return None


def _operands(problem: Problem) -> list[Operand]:
    return [*(each for _, each in problem.inputs if isinstance(each, Operand)), *problem.outputs]


def build_graph(frontend: Any, problem: Problem, choice: Choice, **device: Any) -> Any:
    """The graph with its candidate plans, of which none is built yet. Raises if there are none.

    Its buffers are the input arrays, the outputs and then the floats, each in their order.
    """

    def data_type(dtype: np.dtype[Any]) -> Any:
        return getattr(frontend.data_type, _DATA_TYPES[dtype.name])

    operands = _operands(problem)
    wide = data_type(operands[0].dtype if operands[0].dtype.itemsize == 8 else FLOAT32)
    graph = frontend._pybind_module.backend_graph(
        io_data_type=data_type(operands[0].dtype),
        intermediate_data_type=wide,
        compute_data_type=wide,
        **device,
    )
    array_ids, float_ids = itertools.count(1), itertools.count(len(operands) + 1)
    given: dict[str, list[Any]] = {}
    for keyword, each in problem.inputs:
        by_value = not isinstance(each, Operand)
        operand = each if isinstance(each, Operand) else nhwc((1, 1, 1, 1), FLOAT32)
        tensor = graph.tensor(
            dim=list(operand.dims),
            stride=list(operand.strides),
            data_type=data_type(operand.dtype),
            is_pass_by_value=by_value,
            uid=next(float_ids if by_value else array_ids),
        )
        given.setdefault(keyword, []).append(tensor)
    inputs = {key: tuple(each) if len(each) > 1 else each[0] for key, each in given.items()}
    made = getattr(graph, problem.node)(**inputs, **dict(problem.options))
    tensors = [each for each in made if each is not None] if isinstance(made, list) else [made]
    for tensor, operand in zip(tensors, problem.outputs, strict=True):
        tensor.set_output(True).set_uid(next(array_ids)).set_data_type(data_type(operand.dtype))
        tensor.set_dim(list(operand.dims)).set_stride(list(operand.strides))

    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
    notes = frontend.numerical_note
    graph.deselect_numeric_notes(
        [notes.DOWN_CONVERT_INPUTS]
        + [notes.NONDETERMINISTIC] * choice.deterministic
        + [notes.TENSOR_CORE] * (not choice.tensor_cores)
    )
    nbytes = sum(math.prod(each.dims) * each.dtype.itemsize for each in operands)
    graph.deselect_workspace_greater_than(max(_WORKSPACE_BYTES, 2 * nbytes))
    graph.check_support()
    return graph


class _Engine(NamedTuple):
    position: int
    workspace_bytes: int


def built_engines(graph: Any) -> Iterator[_Engine]:
    """Builds the graph's plans one by one, the most promising first."""
    for position in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(position)
            engine = _Engine(position, graph.get_workspace_size_plan_at_index(position))
        except Exception as error:
            log.info("cuDNN cannot build plan %d: %s", position, error)
            continue
        yield engine


class _Plan:
    """A problem's engine, chosen on the first run, since only running shows that one works."""

    def __init__(self, library: Library, problem: Problem, choice: Choice) -> None:
        self._library, self._problem, self._choice = library, problem, choice
        floats = [each for _, each in problem.inputs if not isinstance(each, Operand)]
        self._floats = np.array(floats, np.float32)
        self._float_addresses = [self._floats.ctypes.data + 4 * i for i in range(len(floats))]
        self._graph: Any = None
        self._engine: _Engine | None = None
        self._is_declined = False

    def run(self, shards: Sequence[Array]) -> bool:
        if self._engine is not None:
            self._execute(self._engine, shards)
        elif not self._is_declined:
            self._engine = self._choose(shards)
            if self._engine is None:
                log.info("cuDNN has declined %s", self._problem)
                self._graph, self._is_declined = None, True
        return not self._is_declined

    def _execute(self, engine: _Engine, shards: Sequence[Array]) -> None:
        library = self._library
        xp, handle = library.xp, library.handle
        position, nbytes = engine
        workspace = xp.empty(nbytes, np.uint8) if nbytes else None
        addresses = array.array("Q", [shard.data.ptr for shard in shards] + self._float_addresses)
        with library.lock:
            if (stream := xp.cuda.get_current_stream().ptr) != handle.stream:
                library.frontend.set_stream(handle, stream)
            self._graph._execute_with_raw_ptrs(
                *addresses.buffer_info(),
                0 if workspace is None else workspace.data.ptr,
                handle.backend_handle,
                position,
            )

    def _choose(self, shards: Sequence[Array]) -> _Engine | None:
        """Choose an engine, and run it to fill the outputs. Returns None if none works."""
        library = self._library
        try:
            self._graph = build_graph(
                library.frontend, self._problem, self._choice, handle=library.handle.backend_handle
            )
        except Exception as error:
            log.info("cuDNN has no plan: %s", error)
            return None
        working = (each for each in built_engines(self._graph) if self._works(each, shards))
        if not self._choice.timed:
            return next(working, None)
        candidates = itertools.islice(working, _TIMED_PLANS)
        fastest = min(candidates, key=lambda each: self._time(each, shards), default=None)
        if fastest is not None:
            self._execute(fastest, shards)
        return fastest

    def _works(self, engine: _Engine, shards: Sequence[Array]) -> bool:
        try:
            self._execute(engine, shards)
        except MemoryError:
            # The choice lasts, and replicas have to make the same one whatever memory is left.
            if not self._choice.timed:
                raise
            return False
        except Exception as error:
            log.info("cuDNN cannot run plan %d: %s", engine.position, error)
            return False
        return True

    def _time(self, engine: _Engine, shards: Sequence[Array]) -> float:
        cuda = self._library.xp.cuda
        start, end = cuda.Event(), cuda.Event()
        start.record()
        for _ in range(_TIMED_RUNS):
            self._execute(engine, shards)
        end.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end))


_shared_plan = plan_cache(1024)(_Plan)


class Routine:
    """Runs one problem for one kernel context, with the plan that the current settings call for."""

    def __init__(self, ctx: KernelContext, problem: Problem, *, is_tunable: bool = False) -> None:
        self.problem = problem
        self._backend = ctx.backend
        self._has_replicas = ctx.has_replicas
        self._is_tunable = is_tunable
        # A CUDA graph keeps its ops' kernels alive. This reference then keeps the plans alive, and
        # with them the device code that the graph launches.
        self._plans: dict[tuple[bool, bool, bool], _Plan] = {}

    def __call__(self, *shards: Array) -> bool:
        """Fills the outputs, which follow the inputs. False if cuDNN cannot or may not."""
        if not settings.cudnn_enabled:
            return False
        key = settings.cudnn_tf32, settings.cudnn_deterministic, settings.cudnn_benchmark
        plan = self._plans.get(key)
        if plan is None:
            library = _library(self._backend)
            if library is None:
                return False
            plan = self._plans[key] = _shared_plan(library, self.problem, self.choice())
        return plan.run(shards)

    def choice(self) -> Choice:
        deterministic = settings.cudnn_deterministic or self._has_replicas
        return Choice(
            tensor_cores=settings.cudnn_tf32 or self.problem.outputs[0].dtype != FLOAT32,
            deterministic=deterministic,
            timed=self._is_tunable
            and settings.cudnn_benchmark
            and not deterministic
            and not self._backend.xp.cuda.get_current_stream().is_capturing(),
        )
