"""The part of cuBLASLt that matrix products need, through ctypes. Matrices are column-major."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from distrt._backends.cuda.switches import report_missing

CUBLAS_STATUS_SUCCESS = 0
CUBLAS_STATUS_INVALID_VALUE = 7
CUBLAS_STATUS_ARCH_MISMATCH = 8
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE = 10
CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER = 11
CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD = 12
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
CUBLASLT_EPILOGUE_RELU = 2
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_EPILOGUE_GELU = 32
CUBLASLT_EPILOGUE_GELU_AUX = 160
CUBLASLT_EPILOGUE_DGELU = 192
CUBLASLT_EPILOGUE_BGRADB = 512

#: The alignment in bytes that every plan assumes, which is enough for tensor cores. It is fixed
#: because replicas could choose different algorithms if the choice followed their addresses.
ALIGNMENT = 16
DATA_TYPES = {
    "float16": CUDA_R_16F,
    "bfloat16": CUDA_R_16BF,
    "float32": CUDA_R_32F,
    "float64": CUDA_R_64F,
}
_MOST_WORKSPACE_BYTES = 32 << 20
_MOST_PLANS = 4096
#: With these, cublasLtMatmul has queued nothing, so the product can be computed another way.
_REFUSALS = (CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_NEW = POINTER(c_void_p)
_SETTER = (c_void_p, c_int, c_void_p, c_size_t)
#: The parameters of each function. All return a status.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (_NEW,),
    "cublasLtMatmulDescCreate": (_NEW, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _SETTER,
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatrixLayoutCreate": (_NEW, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _SETTER,
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceCreate": (_NEW,),
    "cublasLtMatmulPreferenceSetAttribute": _SETTER,
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, POINTER(c_int)),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


class Operand(NamedTuple):
    """How a stack of matrices lies in memory, in elements."""

    #: Whether the stored matrix is the transpose of the one that is multiplied.
    is_transposed: bool
    leading: int
    #: From one matrix to the next. With 0, one matrix serves the whole batch.
    step: int


class Problem(NamedTuple):
    """`batch` products of an (m, k) and a (k, n) matrix, with dense results."""

    dtype: str
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    #: Whether a vector of length m is added to each column.
    has_bias: bool = False
    tf32: bool = False
    #: What follows the bias: 0, or one of the other `CUBLASLT_EPILOGUE` values.
    epilogue: int = 0
    #: The dtype of the result, the bias and the addend. None means that of the operands.
    out_dtype: str | None = None
    #: The stride from one product's bias to the next, in elements.
    bias_step: int = 0


def check(status: int, function: str) -> None:
    if status != CUBLAS_STATUS_SUCCESS:
        raise RuntimeError(
            f"{function} failed with the cuBLAS status {status}. To compute matrix products "
            "without cuBLASLt, set DISTRT_CUDA_OFF=matmul."
        )


class Descriptor:
    """One of the library's "MatmulDesc", "MatrixLayout" or "MatmulPreference" objects."""

    def __init__(self, functions: Any, kind: str, *arguments: int) -> None:
        made = c_void_p()
        create = f"cublasLt{kind}Create"
        check(getattr(functions, create)(ctypes.byref(made), *arguments), create)
        #: ctypes passes the object for its address.
        self._as_parameter_ = made
        self._setter_name = f"cublasLt{kind}SetAttribute"
        self._setter = getattr(functions, self._setter_name)
        weakref.finalize(self, getattr(functions, f"cublasLt{kind}Destroy"), made).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        status = self._setter(self, attribute, ctypes.byref(value), ctypes.sizeof(value))
        check(status, self._setter_name)


class Plan:
    """A problem's descriptors and, once `choose` has succeeded, its algorithm."""

    def __init__(self, functions: Any, problem: Problem) -> None:
        self._functions, self._problem = functions, problem
        is_double = problem.dtype == "float64"
        compute = CUBLAS_COMPUTE_32F_FAST_TF32 if problem.tf32 else CUBLAS_COMPUTE_32F
        types = (CUBLAS_COMPUTE_64F, CUDA_R_64F) if is_double else (compute, CUDA_R_32F)
        self.operation = Descriptor(functions, "MatmulDesc", *types)
        for attribute, operand in (
            (CUBLASLT_MATMUL_DESC_TRANSA, problem.a),
            (CUBLASLT_MATMUL_DESC_TRANSB, problem.b),
        ):
            turn = CUBLAS_OP_T if operand.is_transposed else CUBLAS_OP_N
            self.operation.set(attribute, c_int32(turn))
        m, n, k = problem.m, problem.n, problem.k
        if epilogue := problem.epilogue | CUBLASLT_EPILOGUE_BIAS * problem.has_bias:
            self.operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(epilogue))
        # The heuristic reads only the alignment of these addresses.
        somewhere = c_void_p(4096 + ALIGNMENT)
        if problem.has_bias or problem.epilogue == CUBLASLT_EPILOGUE_BGRADB:
            self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, somewhere)
        if problem.bias_step:
            self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, c_int64(problem.bias_step))
        if problem.epilogue in (CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_DGELU):
            self.operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, somewhere)
            self.operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, c_int64(m))
        self.layouts = (
            self._layout(problem.dtype, m, k, problem.a),
            self._layout(problem.dtype, k, n, problem.b),
            self._layout(problem.out_dtype or problem.dtype, m, n, Operand(False, m, m * n)),
        )
        self.workspace_bytes = 0
        self._number = ctypes.c_double if is_double else ctypes.c_float
        self._choice = HeuristicResult()
        #: Some addresses are part of `operation`, which all threads share.
        self._lock = threading.Lock()

    def _layout(self, dtype: str, rows: int, columns: int, operand: Operand) -> Descriptor:
        stored = (columns, rows) if operand.is_transposed else (rows, columns)
        data_type, batch = DATA_TYPES[dtype], self._problem.batch
        layout = Descriptor(self._functions, "MatrixLayout", data_type, *stored, operand.leading)
        if batch > 1:
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(batch))
            layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(operand.step))
        return layout

    def preference(self) -> Descriptor:
        wanted = Descriptor(self._functions, "MatmulPreference")
        wanted.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(_MOST_WORKSPACE_BYTES))
        # The other ways to add up the parts of a split sum round each part to the result's dtype.
        scheme = c_uint32(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        wanted.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)
        problem = self._problem
        out_step = problem.m * problem.n if problem.batch > 1 else 0
        itemsize = {"float32": 4, "float64": 8}.get(problem.dtype, 2)
        for attribute, step in (
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.step),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.step),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_step),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_step),
        ):
            # It must hold for every matrix of a batch.
            wanted.set(attribute, c_uint32(math.gcd(ALIGNMENT, step * itemsize)))
        return wanted

    def choose(self, handle: c_void_p) -> bool:
        """Take the heuristic's first algorithm, if any. Benchmarking could make ranks disagree."""
        a, b, out = self.layouts
        count = c_int(0)
        status = self._functions.cublasLtMatmulAlgoGetHeuristic(
            *(handle, self.operation, a, b, out, out, self.preference()),
            *(1, ctypes.byref(self._choice), ctypes.byref(count)),
        )
        if status or count.value < 1 or self._choice.state:
            return False
        self.workspace_bytes = self._choice.workspaceSize
        self._call = self._bound(handle)
        return True

    def _bound(self, handle: c_void_p) -> Callable[..., int]:
        """cublasLtMatmul, with every argument that is fixed already converted."""
        matmul, size = self._functions.cublasLtMatmul, c_size_t(self.workspace_bytes)
        operation, of_a, of_b, of_out = (d._as_parameter_ for d in (self.operation, *self.layouts))
        zero, one = (ctypes.byref(self._number(value)) for value in (0, 1))
        algorithm = ctypes.byref(self._choice)

        def call(a: int, b: int, out: int, addend: int, workspace: int, stream: int) -> int:
            beta, c = (one, addend) if addend else (zero, out)
            return matmul(
                handle, operation, one, a, of_a, b, of_b, beta, c, of_out, out, of_out,
                algorithm, workspace, size, stream,
            )  # fmt: skip

        return call

    def launch(
        self, xp: Any, a: int, b: int, out: int, bias: int, addend: int = 0, aux: int = 0
    ) -> bool:
        """Queues `out = epilogue(a @ b + addend + bias)`. False if the library declines after all.

        The arguments are addresses, with 0 for what the problem does not have. The addend may be
        `out`. `aux` is GELU's input, and the bias's gradient is written to `bias`.
        """
        stream = xp.cuda.get_current_stream().ptr
        # The pool lends this memory again only to later work on the same stream.
        workspace = xp.empty(self.workspace_bytes, "uint8") if self.workspace_bytes else None
        workspace_address = 0 if workspace is None else workspace.data.ptr
        with self._lock:
            if bias:
                self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
            if aux:
                self.operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, c_void_p(aux))
            status = self._call(a, b, out, addend, workspace_address, stream)
        if status and status not in _REFUSALS:
            check(status, "cublasLtMatmul")
        return not status


class Library:
    """The cuBLASLt handle and the cached plans of the GPU that is current at creation."""

    def __init__(self, functions: Any) -> None:
        self._functions = functions
        self._handle = c_void_p()
        check(functions.cublasLtCreate(ctypes.byref(self._handle)), "cublasLtCreate")
        self._plans: dict[Problem, Plan | None] = {}

    def plan(self, problem: Problem) -> Plan | None:
        """The plan for `problem`, or None if cuBLASLt has no algorithm for it."""
        if problem in self._plans:
            return self._plans[problem]
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        sizes = (problem.batch, problem.m, problem.n, problem.k)
        if max(*sizes, problem.a.leading, problem.b.leading) >= 2**31:
            return None
        plan = Plan(self._functions, problem)
        chosen = self._plans[problem] = plan if plan.choose(self._handle) else None
        return chosen


def open_library() -> Any:
    """Load the same cuBLASLt that CuPy uses, whether it comes from a wheel or a toolkit."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def declare(functions: Any) -> Any:
    for name, parameters in SIGNATURES.items():
        function = getattr(functions, name)
        function.argtypes, function.restype = parameters, c_int
    return functions


#: By the index of the GPU. They last as long as the process.
_libraries: dict[int, Library | None] = {}


def library(device: int) -> Library | None:
    """cuBLASLt on `device`, which must be current. Warns and returns None if it is unusable."""
    if device not in _libraries:
        try:
            _libraries[device] = Library(declare(open_library()))
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            _libraries[device] = None
            report_missing("cuBLASLt", error, "matrix products use CuPy's slower ones")
    return _libraries[device]
