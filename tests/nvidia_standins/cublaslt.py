"""cuBLASLt without a GPU. Descriptors are the real library's; the rest is computed with NumPy.

It follows the cuBLAS manual: matrices are column-major, and D = alpha op(A) op(B) + beta C, plus a
bias with one element per row of D. An epilogue then applies an activation or its gradient.
"""

import ctypes
import functools
import types
from ctypes import c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import ml_dtypes
import numpy as np

from distrt._backends.cuda import cublaslt
from tests.cupy_standin import devices

SUCCESS, INVALID_VALUE, NOT_SUPPORTED = 0, 7, 15
DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
#: An epilogue is `DEFAULT`, or has some of these bits.
DEFAULT, RELU, BIAS, GELU, DGELU, AUX, BGRADB = 1, 2, 4, 32, 64, 128, 512
EPILOGUES = {DEFAULT, BIAS, DGELU | AUX, BGRADB}
EPILOGUES |= {activation | bias for activation in (RELU, GELU, GELU | AUX) for bias in (0, BIAS)}
#: The number and type of each attribute, as cublasLt.h documents them.
ATTRIBUTES = {
    "MatmulDesc": {
        "compute": (0, c_int32),
        "scale": (1, c_int32),
        "turn_a": (3, c_int32),
        "turn_b": (4, c_int32),
        "epilogue": (7, c_uint32),
        "bias": (8, c_uint64),
        "bias_step": (10, c_int64),
        "aux": (11, c_uint64),
        "aux_leading": (12, c_int64),
    },
    "MatrixLayout": {
        "type": (0, c_uint32),
        "rows": (2, c_uint64),
        "columns": (3, c_uint64),
        "leading": (4, c_int64),
        "batch": (5, c_int32),
        "step": (6, c_int64),
    },
    "MatmulPreference": {
        "workspace": (1, c_uint64),
        "reductions": (3, c_uint32),
        **{f"align_{name}": (5 + at, c_uint32) for at, name in enumerate("abcd")},
    },
}

real_library = functools.cache(cublaslt.open_library)
#: What a test may look at or change: the products made, and what to decline at which call.
state = types.SimpleNamespace()


def read(kind, descriptor):
    """A descriptor's attributes, from the real library."""
    get = getattr(real_library(), f"cublasLt{kind}GetAttribute")
    get.argtypes = (c_void_p, c_int, c_void_p, c_size_t, c_void_p)
    found = {}
    for name, (number, c_type) in ATTRIBUTES[kind].items():
        value, written = c_type(), c_size_t()
        size = ctypes.sizeof(value)
        assert get(descriptor, number, ctypes.byref(value), size, ctypes.byref(written)) == 0
        found[name] = value.value
    return types.SimpleNamespace(**found)


def _described(operation, *layouts):
    """Fails where the library would report an invalid value."""
    how = read("MatmulDesc", operation)
    a, b, c, d = (read("MatrixLayout", layout) for layout in layouts)
    m, k = (a.columns, a.rows) if how.turn_a else (a.rows, a.columns)
    inner, n = (b.columns, b.rows) if how.turn_b else (b.rows, b.columns)
    assert inner == k and (m, n) == (c.rows, c.columns) == (d.rows, d.columns)
    assert min(m, n, k) > 0
    for each in (a, b, c, d):
        assert each.leading >= each.rows and each.step >= 0
        assert each.batch == d.batch
    # Half-precision operands may have a float32 result.
    assert a.type == b.type and c.type == d.type in ((a.type, 0) if a.type > 1 else (a.type,))
    assert d.batch == 1 or d.step >= d.leading * d.columns
    allowed = {0: [(COMPUTE_32F, 0), (COMPUTE_TF32, 0)], 1: [(COMPUTE_64F, 1)]}
    assert (how.compute, how.scale) in allowed.get(d.type, [(COMPUTE_32F, 0)])
    assert how.epilogue in EPILOGUES
    assert bool(how.bias) == bool(how.epilogue & (BIAS | BGRADB))
    if how.epilogue & AUX:
        assert how.aux and how.aux_leading % 8 == 0 and how.aux_leading >= d.rows
    return how, (a, b, c, d)


def _matrices(address, layout):
    dtype = np.dtype(DTYPES[layout.type])
    shape, steps = (layout.batch, layout.rows, layout.columns), (layout.step, 1, layout.leading)
    count = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in steps])


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _create(handle):
    handle[0] = 1 + devices.get_device()
    return SUCCESS


def _heuristic(handle, operation, a, b, c, d, preference, wanted, results, count):
    how, layouts = _described(operation, a, b, c, d)
    limits = read("MatmulPreference", preference)
    assert handle == 1 + devices.get_device() and wanted >= 1
    state.searches += 1
    count[0] = 0
    if state.declines_search(how):
        return NOT_SUPPORTED
    result = cublaslt.HeuristicResult.from_address(results)
    result.workspaceSize = min(limits.workspace, 256 * (layouts[3].rows % 2))
    # The algorithm relies on all the alignment that it was promised.
    promised = [limits.align_a, limits.align_b, limits.align_c, limits.align_d]
    promised += [min(address & -address, 256) or 1 for address in (how.bias, how.aux)]
    result.algo[:7] = [*promised, result.workspaceSize]
    result.state, count[0] = SUCCESS, 1
    return SUCCESS


def _matmul(handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, *rest):
    algorithm, workspace, workspace_bytes, stream = rest
    how, layouts = _described(operation, of_a, of_b, of_c, of_d)
    *alignments, needed = (c_uint64 * 7).from_address(algorithm)
    assert handle == 1 + devices.get_device()
    for address, alignment in zip((a, b, c, d, how.bias, how.aux), alignments, strict=True):
        assert address % alignment == 0, "a pointer is less aligned than the heuristic was told"
    assert workspace_bytes >= needed and (workspace or not needed)
    if (workspace or 0) % 256:
        return INVALID_VALUE
    if state.declines_launch(how):
        return state.refusal
    number, wide = (ctypes.c_double, np.float64) if how.scale else (ctypes.c_float, np.float32)
    alpha, beta = (number.from_address(each).value for each in (alpha, beta))
    state.products.append(types.SimpleNamespace(how=how, layouts=layouts, a=a, b=b))

    def operand(address, layout, is_turned):
        values = _matrices(address, layout).astype(wide)
        if how.compute == COMPUTE_TF32:
            values = ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return values.swapaxes(1, 2) if is_turned else values

    def like_d(address, **changes):
        return _matrices(address, types.SimpleNamespace(**vars(layouts[3]) | changes))

    @np.errstate(all="ignore")
    def compute():
        if needed:
            ctypes.memset(workspace, 0xFF, needed)
        result = alpha * (operand(a, layouts[0], how.turn_a) @ operand(b, layouts[1], how.turn_b))
        if beta:
            result += beta * _matrices(c, layouts[2]).astype(wide)
        if how.epilogue & BIAS:
            result += like_d(how.bias, columns=1, step=how.bias_step).astype(wide)
        if how.epilogue & RELU:
            result = np.maximum(result, 0)
        if how.epilogue & GELU:
            if how.epilogue & AUX:
                like_d(how.aux, leading=how.aux_leading)[...] = result
            result = _gelu(result)
        if how.epilogue & DGELU:
            # The imaginary part of a small complex step gives the slope.
            x = like_d(how.aux, leading=how.aux_leading).astype(float)
            result *= _gelu(x + 1e-20j).imag / 1e-20
        if how.epilogue & BGRADB:
            sums = operand(b, layouts[1], how.turn_b).sum(axis=1)
            like_d(how.bias, rows=layouts[3].columns, columns=1)[..., 0] = sums
        _matrices(d, layouts[3])[...] = result

    devices.enqueue(compute, stream or 0)
    return SUCCESS


class _Foreign:
    """A Python function that gets its arguments through the C types that its caller declares."""

    def __init__(self, function):
        self._function = function

    def __call__(self, *arguments):
        received = []
        prototype = ctypes.CFUNCTYPE(None, *self.argtypes)
        # A pointer that ctypes hands to a callback stays valid: it holds only the address.
        prototype(lambda *converted: received.extend(converted))(*arguments)
        assert len(received) == len(arguments)
        return self._function(*received)


class _Library:
    def __init__(self):
        self.cublasLtCreate = _Foreign(_create)
        self.cublasLtMatmulAlgoGetHeuristic = _Foreign(_heuristic)
        self.cublasLtMatmul = _Foreign(_matmul)

    def __getattr__(self, name):
        return getattr(real_library(), name)


def install(monkeypatch):
    state.products, state.searches = [], 0
    state.refusal = NOT_SUPPORTED
    state.declines_search = state.declines_launch = lambda how: False
    monkeypatch.setattr(cublaslt, "open_library", _Library)
    monkeypatch.setattr(cublaslt, "_libraries", {})
