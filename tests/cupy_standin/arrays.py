"""The stand-in's array, and the checks that every call on one goes through."""

import types

import ml_dtypes
import numpy as np

from distrt._backends import cpu_backend
from distrt._backends.dlpack import export_array
from tests.cupy_standin import devices
from tests.cupy_standin.surface import recorded

SURFACE = recorded()
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
#: Tests set this to pretend that MPI can read device memory.
mpi = types.SimpleNamespace(reads_device_memory=False)

_SCALARS = bool | int | float | np.generic
#: Calls that need no kernel when their result shares the operand's memory.
_VIEWS = {
    *("asarray", "ascontiguousarray", "astype", "broadcast_arrays", "broadcast_to", "diagonal"),
    *("expand_dims", "flip", "moveaxis", "ravel", "reshape", "split", "squeeze", "swapaxes"),
    *("transpose", "view", "may_share_memory", "getitem", "as_strided"),
}


class ndarray:
    """Holds a NumPy array without being one. Its other methods are added below."""

    __slots__ = ("_values", "device")
    # NumPy's scalars then leave operators to this class, and NumPy's ufuncs refuse it.
    __array_ufunc__ = None
    __hash__ = None

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    @property
    def T(self):
        return self.transpose()

    @property
    def mT(self):
        return self.swapaxes(-1, -2)

    @property
    def flags(self):
        flags = self._values.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self._values.ctypes.data if self.size else 0)

    def _finished(self):
        self.device.synchronize()
        return self._values

    def get(self, stream=None, order="C", out=None, blocking=True):
        return self._finished().copy(order)

    def item(self):
        return self._finished().item()

    def tolist(self):
        return self._finished().tolist()

    def __bool__(self):
        return bool(self._finished())

    def __int__(self):
        return int(self._finished())

    def __float__(self):
        return float(self._finished())

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __repr__(self):
        return f"stand-in {self._finished()!r} on device {self.device.id}"

    def __getitem__(self, index):
        return call("getitem", _get, self, _wrapped(self, index))

    def __setitem__(self, index, value):
        if not isinstance(value, ndarray | _SCALARS):
            raise ValueError(f"A {type(value).__name__} on the host cannot be assigned.")
        call("setitem", _set, self, _wrapped(self, index), value)

    def __matmul__(self, other):
        return matmul(self, other)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        # mpi4py asks with -1, which means that nothing is ordered for it.
        if stream == -1:
            assert mpi.reads_device_memory, "MPI was given device memory that it cannot read."
            assert self.device.id not in devices.busy, "MPI was given a busy device's memory."
        return export_array(cpu_backend, self._values, {"max_version": max_version})


def wrap(values, device=None):
    array = object.__new__(ndarray)
    array._values = np.asarray(values)
    array.device = devices.Device(device)
    if array.dtype.kind in "OSU":
        raise TypeError(f"Unsupported dtype {array.dtype}")
    return array


def _unwrap(value, found):
    if isinstance(value, ndarray):
        found.append(value)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        items = [_unwrap(item, found) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def call(name, function, /, *args, **kwargs):
    """Run a NumPy function on device arrays, as a kernel on the current device or as a view."""
    found = []
    args = _unwrap(args, found)
    kwargs = {key: _unwrap(value, found) for key, value in kwargs.items()}
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    if name == "diagonal":
        # CuPy has no read-only arrays.
        result.flags.writeable = args[0].flags.writeable

    def deliver(value):
        if isinstance(value, list | tuple):
            return [*map(deliver, value)] if isinstance(value, list) else (*map(deliver, value),)
        if not isinstance(value, np.ndarray | np.generic):
            if name not in _VIEWS:
                devices.launch(found)
            return value
        for source in found if name in _VIEWS else ():
            if value.size == 0 or np.may_share_memory(value, source._values):
                return source if value is source._values else wrap(value, source.device.id)
        devices.launch(found)
        given = [source for source in found if value is source._values]
        return given[0] if given else wrap(value)

    return deliver(result)


def _wrapped(array, index):
    """`index` as a tuple in which host arrays are uploaded and integer arrays wrap around."""
    items = [
        wrap(np.array(item)) if isinstance(item, list | np.ndarray) else item
        for item in (index if isinstance(index, tuple) else (index,))
    ]

    def width(item):
        if isinstance(item, ndarray) and item.dtype == bool:
            return item.ndim
        return 0 if item is None or item is ... or isinstance(item, bool) else 1

    dim = 0
    for position, item in enumerate(items):
        if isinstance(item, ndarray) and item.dtype.kind in "iu" and dim < array.ndim:
            size = max(array.shape[dim], 1)
            items[position] = wrap(item._values.astype(np.int64) % size, item.device.id)
        dim += array.ndim - sum(map(width, items)) if item is ... else width(item)
    return tuple(items)


def _get(values, index):
    # With an ellipsis, integers give a view that has no dimensions instead of a scalar.
    is_plain = all(isinstance(item, int | np.integer) for item in index)
    return values[(*index, ...) if is_plain else index]


def _set(values, index, value):
    if not any(isinstance(item, np.ndarray) for item in index):
        values[index] = value
        return
    # Which of several writes to one element wins is undefined. Unlike in NumPy, the first does.
    positions = np.arange(values.size).reshape(values.shape)[index]
    incoming = np.empty(np.shape(positions), values.dtype)
    incoming[...] = value
    values.flat[np.ravel(positions)[::-1]] = incoming.ravel()[::-1]


def _check_operands(operands):
    for operand in operands:
        if not isinstance(operand, ndarray | _SCALARS):
            raise TypeError(f"Unsupported type {type(operand)}")


class ufunc:
    def __init__(self, name, function=None):
        self.name = self.__name__ = name
        self._function = function or getattr(np, name)

    def __call__(self, *operands, out=None, dtype=None, casting="same_kind"):
        _check_operands(operands)
        options = {"dtype": dtype, "casting": casting, "order": "C"}
        if out is not None:
            options["out"] = out
        return call(self.name, self._function, *operands, **options)

    def _only_for(self, method, *names):
        if self.name not in names:
            raise NotImplementedError(f"`{self.name}.{method}` is not supported yet")

    def at(self, a, indices, b):
        self._only_for("at", "add")
        _check_operands((a, b))
        if a.dtype == BFLOAT16 or (a.itemsize < 4 and a.dtype != np.float16):
            raise TypeError(f"add.at does not support {a.dtype}")
        call("at", np.add.at, a, _wrapped(a, indices), b)

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        self._only_for("reduce", "add", "multiply")
        return call("reduce", self._function.reduce, array, axis, dtype, out, keepdims)

    def accumulate(self, array, axis=0, dtype=None, out=None):
        self._only_for("accumulate", "add", "multiply")
        return call("accumulate", self._function.accumulate, array, axis, dtype, out)


def matmul(a, b, out=None):
    if not (isinstance(a, ndarray) and isinstance(b, ndarray)):
        raise TypeError("matmul takes two device arrays")
    if BFLOAT16 in (a.dtype, b.dtype) and max(a.ndim, b.ndim) > 2:
        raise TypeError("a batched bfloat16 product would reach CuPy's integer kernel")
    product = call("matmul", np.matmul, a, b, out)
    return product.astype(BFLOAT16) if a.dtype == b.dtype == BFLOAT16 and out is None else product


def check_call(name, parameters, args, kwargs):
    """Refuse the arguments that CuPy's function with these `parameters` does not take."""
    names = parameters.split()
    for key in kwargs:
        if key not in names and not parameters.rpartition(" ")[2].startswith("**"):
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    starred = [position for position, each in enumerate(names) if each.startswith("*")]
    limit = starred[0] if starred else len(names)
    if len(args) > limit and (not starred or names[limit] == "*"):
        raise TypeError(f"{name}() takes at most {limit} positional arguments")
    if kwargs.get("kind") not in (None, "stable") and "sort" in name:
        raise ValueError("kind can only be None or 'stable'")


def refuse_bfloat16(name, array):
    if name in ("var", "std") and array.dtype == BFLOAT16:
        raise TypeError(f"{name} has no bfloat16 kernel")


def _method(name, parameters):
    def method(self, *args, **kwargs):
        check_call(name, parameters, args, kwargs)
        refuse_bfloat16(name, self)
        return call(name, getattr(np.ndarray, name), self, *args, **kwargs)

    return method


_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_UNREFLECTED = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}


def _add_members():
    for name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"):
        setattr(ndarray, name, property(lambda self, name=name: getattr(self._values, name)))
    for name, parameters in SURFACE["methods"].items():
        if name not in vars(ndarray):
            setattr(ndarray, name, _method(name, parameters))
    for stem, name in (_OPERATORS | _UNREFLECTED).items():
        function = ufunc(name)
        setattr(ndarray, f"__{stem}__", lambda *operands, f=function: f(*operands))
        if stem in _OPERATORS:
            setattr(ndarray, f"__r{stem}__", lambda self, other, f=function: f(other, self))
            setattr(
                ndarray, f"__i{stem}__", lambda self, other, f=function: f(self, other, out=self)
            )


_add_members()
