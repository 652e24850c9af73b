"""A stand-in for cuDNN's frontend: one node per graph, computed by PyTorch on raw addresses.

It holds callers to the order of calls, sizes, strides, types and alignment that cuDNN asks for.
Every graph has the same four engines. They differ in their notes, workspace and willingness, not in
their results.
"""

import ctypes
import enum
import sys
import types
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from tests.cupy_standin import devices

data_type = enum.Enum("data_type", "NOT_SET HALF BFLOAT16 FLOAT DOUBLE INT32")
heur_mode = enum.Enum("heur_mode", "A B FALLBACK")
numerical_note = enum.Enum("numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS NONDETERMINISTIC")
_DTYPES = {
    data_type.HALF: np.dtype(np.float16),
    data_type.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    data_type.FLOAT: np.dtype(np.float32),
    data_type.DOUBLE: np.dtype(np.float64),
    data_type.INT32: np.dtype(np.int32),
}


class Engine(NamedTuple):
    name: str
    notes: set
    workspace: int


ENGINES = (
    Engine("greedy", set(), 1 << 40),
    Engine("atomic", {numerical_note.TENSOR_CORE, numerical_note.NONDETERMINISTIC}, 256),
    Engine("tensor", {numerical_note.TENSOR_CORE}, 512),
    Engine("plain", set(), 0),
)


class Run(NamedTuple):
    node: str
    engine: str
    stream: int
    #: By keyword, and the outputs by position.
    addresses: dict


class cudnnGraphNotSupportedError(Exception):
    pass


class Handle:
    def __init__(self):
        self.backend_handle, self.stream, self.device = id(self), 0, devices.get_device()


def _fresh_state():
    # `failing` goes from a node to the step that fails: "support", "build" or "execute".
    return {"handles": {}, "graphs": [], "runs": [], "failing": {}, "version": 91900}


state = types.SimpleNamespace(**_fresh_state())


def create_handle():
    handle = Handle()
    state.handles[handle.backend_handle] = handle
    return handle


def set_stream(handle, stream):
    handle.stream = stream


def backend_version():
    return state.version


class tensor:
    def __init__(self, dim=(), stride=(), kind=data_type.NOT_SET, uid=None, by_value=False):
        self.dim, self.stride, self.kind, self.uid = list(dim), list(stride), kind, uid
        self.by_value, self.is_output = by_value, False

    def _with(self, **attributes):
        vars(self).update(attributes)
        return self

    def set_output(self, value):
        return self._with(is_output=value)

    def set_uid(self, value):
        return self._with(uid=value)

    def set_data_type(self, value):
        return self._with(kind=value)

    def set_dim(self, value):
        return self._with(dim=value)

    def set_stride(self, value):
        return self._with(stride=value)

    def _at(self, address):
        dtype = _DTYPES[self.kind]
        count = 1 + sum((size - 1) * step for size, step in zip(self.dim, self.stride, strict=True))
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
        steps = [step * dtype.itemsize for step in self.stride]
        return np.ndarray(self.dim, dtype, memory, strides=steps)


def _require(condition, message):
    if not condition:
        raise cudnnGraphNotSupportedError(message)


def _convolve(image, weight, pre_padding, post_padding, stride, dilation):
    pads = [pre_padding[1], post_padding[1], pre_padding[0], post_padding[0]]
    groups = image.shape[1] // weight.shape[1]
    padded = torch.nn.functional.pad(image, pads)
    return torch.nn.functional.conv2d(padded, weight, None, stride, 0, dilation, groups)


def _gradient(function, shape, loss):
    x = loss.new_zeros(shape).requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(function(x), x, loss)[0]


def _for_each_query_head(shared, q):
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _scores(q, k, attn_scale, right_bound, bias=None, seq_len_q=None, seq_len_kv=None):
    """Rounded to float32, as cuDNN's are. A huge or infinite bias gives NaN, as it may there."""
    scores = q @ _for_each_query_head(k, q).mT * attn_scale
    queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    if bias is not None:
        scores = scores + bias.where(bias.abs() < 1e9, torch.nan)
    if right_bound is not None:
        scores = scores.masked_fill(keys > queries + right_bound, -torch.inf)
    if seq_len_kv is not None:
        scores = scores.masked_fill((keys >= seq_len_kv) | (queries >= seq_len_q), -torch.inf)
    return scores.float().to(q.dtype)


def _masking(q, k, right_bound, use_padding_mask, **tensors):
    """Checks the arguments that hide keys, and gives those that are tensors."""
    _require(q.dim[1] % k.dim[1] == 0, "the key heads divide the query heads")
    _require(right_bound is None or right_bound >= 0, "the right bound is not negative")
    for name in ("seq_len_q", "seq_len_kv"):
        _require(use_padding_mask is (tensors[name] is not None), "padding needs both lengths")
        _require(not use_padding_mask or tensors[name].dim == [q.dim[0], 1, 1, 1], "per sample")
    return tensors


class backend_graph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        wide = data_type.DOUBLE if io_data_type is data_type.DOUBLE else data_type.FLOAT
        _require(intermediate_data_type is compute_data_type is wide, "compute type")
        assert state.handles[handle].device == devices.get_device()
        self._io, self._step, self._tensors = io_data_type, 0, []
        self._barred, self._most, self._built = set(), float("inf"), set()
        state.graphs.append(self)

    def tensor(self, *, dim, stride, data_type, is_pass_by_value, uid):
        self._tensors.append(tensor(dim, stride, data_type, uid, is_pass_by_value))
        return self._tensors[-1]

    def _node(self, name, inputs, count, compute):
        """`compute` takes the inputs' values and gives a list of the outputs'."""
        self.node, self._compute = name, compute
        self._inputs = {key: each for key, each in inputs.items() if each is not None}
        self._outputs = [tensor() for _ in range(count)]
        self._tensors += self._outputs
        return list(self._outputs) if count > 1 else self._outputs[0]

    def conv_fprop(self, *, image, weight, pre_padding, post_padding, stride, dilation):
        geometry = self._geometry(pre_padding, post_padding, stride, dilation)
        inputs = {"image": image, "weight": weight}
        return self._node("conv_fprop", inputs, 1, lambda **x: [_convolve(**x, **geometry)])

    def conv_dgrad(self, *, loss, filter, pre_padding, post_padding, stride, dilation):
        geometry = self._geometry(pre_padding, post_padding, stride, dilation)

        def compute(loss, filter):
            shape = self._outputs[0].dim
            return [_gradient(lambda image: _convolve(image, filter, **geometry), shape, loss)]

        return self._node("conv_dgrad", {"loss": loss, "filter": filter}, 1, compute)

    def conv_wgrad(self, *, image, loss, pre_padding, post_padding, stride, dilation):
        geometry = self._geometry(pre_padding, post_padding, stride, dilation)

        def compute(image, loss):
            shape = self._outputs[0].dim
            return [_gradient(lambda weight: _convolve(image, weight, **geometry), shape, loss)]

        return self._node("conv_wgrad", {"image": image, "loss": loss}, 1, compute)

    def _geometry(self, before, after, stride, dilation):
        _require(min(*before, *after) >= 0, "negative padding")
        return dict(pre_padding=before, post_padding=after, stride=stride, dilation=dilation)  # noqa: C408

    def batchnorm(self, *, input, scale, bias, in_running_mean, in_running_var, epsilon, momentum):
        assert in_running_mean is in_running_var is momentum is None
        _require(epsilon.by_value, "epsilon is passed by value")

        def compute(input, scale, bias, epsilon):
            variance, mean = torch.var_mean(input, (0, 2, 3), correction=0, keepdim=True)
            inverse = (variance + epsilon).rsqrt()
            return [(input - mean) * inverse * scale + bias, mean, inverse]

        inputs = {"input": input, "scale": scale, "bias": bias, "epsilon": epsilon}
        return [*self._node("batchnorm", inputs, 3, compute), None, None]

    def batchnorm_backward(self, *, grad, input, scale, mean, inv_variance):
        def compute(grad, input, scale, mean, inverse):
            normal, count = (input - mean) * inverse, input.numel() // input.shape[1]
            of_scale, of_bias = (x.sum((0, 2, 3), keepdim=True) for x in (grad * normal, grad))
            of_input = (grad - (of_bias + normal * of_scale) / count) * scale * inverse
            return [of_input, of_scale, of_bias]

        inputs = dict(grad=grad, input=input, scale=scale, mean=mean, inverse=inv_variance)  # noqa: C408
        return self._node("batchnorm_backward", inputs, 3, compute)

    def sdpa(
        self,
        *,
        q,
        k,
        v,
        attn_scale,
        diagonal_band_right_bound,
        use_padding_mask,
        generate_stats,
        bias=None,
        seq_len_q=None,
        seq_len_kv=None,
        dropout=(),
    ):
        assert generate_stats is True

        def compute(q, k, v, mask=1, scale=1, **masking):
            scores = _scores(q, k, attn_scale, diagonal_band_right_bound, **masking)
            v = _for_each_query_head(v, q)
            return [scores.softmax(-1) * mask * scale @ v, scores.logsumexp(-1, keepdim=True)]

        inputs = {"q": q, "k": k, "v": v}
        inputs |= _masking(
            q,
            k,
            diagonal_band_right_bound,
            use_padding_mask,
            bias=bias,
            seq_len_q=seq_len_q,
            seq_len_kv=seq_len_kv,
        )
        inputs |= zip(("mask", "scale"), dropout, strict=bool(dropout))
        return self._node("sdpa", inputs, 2, compute)

    def sdpa_backward(
        self,
        *,
        q,
        k,
        v,
        o,
        dO,
        stats,
        attn_scale,
        diagonal_band_right_bound,
        use_padding_mask,
        use_deterministic_algorithm,
        bias=None,
        seq_len_q=None,
        seq_len_kv=None,
        dropout=(),
    ):
        self.is_deterministic = use_deterministic_algorithm

        def compute(q, k, v, o, dO, stats, mask=1, scale=1, inverse=1, **masking):
            scores = _scores(q, k, attn_scale, diagonal_band_right_bound, **masking)
            weights, groups = (scores - stats).exp(), (k.shape[1], -1)
            k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
            expected = (dO * o).sum(-1, keepdim=True) * inverse
            of_scores = weights * (dO @ v.mT * mask - expected) * scale * attn_scale
            shared = of_scores.mT @ q, (weights * mask * scale).mT @ dO
            return [of_scores @ k, *(each.unflatten(1, groups).sum(2) for each in shared)]

        inputs = {"q": q, "k": k, "v": v, "o": o, "dO": dO, "stats": stats}
        inputs |= _masking(
            q,
            k,
            diagonal_band_right_bound,
            use_padding_mask,
            bias=bias,
            seq_len_q=seq_len_q,
            seq_len_kv=seq_len_kv,
        )
        inputs |= zip(("mask", "scale", "inverse"), dropout, strict=bool(dropout))
        return self._node("sdpa_backward", inputs, 3, compute)

    def _advance(self, step):
        assert self._step == step - 1, "The graph's methods were called out of order."
        self._step = step

    def validate(self):
        self._advance(1)
        uids = [each.uid for each in self._tensors]
        assert None not in uids and len(set(uids)) == len(uids)
        assert all(each.is_output for each in self._outputs)
        for each in self._tensors:
            assert len(each.dim) == len(each.stride) == 4 and min(*each.dim, *each.stride) > 0
        shapes = {key: torch.zeros(each.dim) for key, each in self._inputs.items()}
        made = [list(each.shape) for each in self._compute(**shapes)]
        assert made == [each.dim for each in self._outputs], "wrong output sizes"

    def build_operation_graph(self):
        self._advance(2)
        for each in self._tensors:
            if each in (self._inputs.get("seq_len_q"), self._inputs.get("seq_len_kv")):
                _require(each.kind is data_type.INT32, "lengths are int32")
                continue
            if self.node.startswith("sdpa"):
                is_wide = each.dim[-1] == 1
                _require(self._io in (data_type.HALF, data_type.BFLOAT16), "half precision only")
                _require(each.stride[-1] == 1, "the last stride is 1")
                _require(is_wide or not any(n % 8 for n in (each.dim[-1], *each.stride[:3])), "8")
                is_wide |= each is self._inputs.get("bias") and each.kind is data_type.FLOAT
            else:
                is_wide = self.node.startswith("batch") and each.dim[0] == each.dim[2] == 1
                _require(each.stride[1] == 1, "channels last only")
            _require(each.kind is (data_type.FLOAT if is_wide else self._io), "data type")

    def create_execution_plans(self, modes):
        self._advance(3)
        assert modes and all(isinstance(mode, heur_mode) for mode in modes)

    def deselect_numeric_notes(self, notes):
        assert self._step >= 3, "A filter applies only to the plans that exist."
        self._barred |= set(notes)

    def deselect_workspace_greater_than(self, limit):
        self._most = limit

    def check_support(self):
        self._advance(4)
        _require(state.failing.get(self.node) != "support", "no engine")

    def get_execution_plan_count(self):
        return len(ENGINES)

    def build_plan_at_index(self, index):
        assert self._step == 4
        engine = ENGINES[index]
        _require(not engine.notes & self._barred and engine.workspace <= self._most, "deselected")
        _require(state.failing.get(self.node) != "build", "compilation failed")
        self._built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        assert index in self._built
        return ENGINES[index].workspace

    def _execute_with_raw_ptrs(self, user_ptrs_array, n_user, workspace, handle, plan_index):
        handle, engine = state.handles[handle], ENGINES[plan_index]
        assert plan_index in self._built and handle.device == devices.get_device()
        if n_user != len(self._tensors):
            raise ValueError(f"n_user ({n_user}) does not match expected user slot count")
        if state.failing.get(self.node) == "execute":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        ordered = sorted(self._tensors, key=lambda each: each.uid)
        given = (ctypes.c_uint64 * n_user).from_address(user_ptrs_array)
        address = dict(zip(ordered, given, strict=True))
        assert all(at and (each.by_value or at % 16 == 0) for each, at in address.items())
        assert bool(workspace) or not engine.workspace
        views = {each: each._at(at) for each, at in address.items()}
        views |= {each: view.copy() for each, view in views.items() if each.by_value}
        named = {**self._inputs, **dict(enumerate(self._outputs))}
        addresses = {key: address[each] for key, each in named.items()}
        state.runs.append(Run(self.node, engine.name, handle.stream, addresses))

        def work():
            ctypes.memset(workspace, 0xFF, engine.workspace)
            values = {key: views[each].astype(np.float64) for key, each in self._inputs.items()}
            results = self._compute(**{key: torch.from_numpy(x) for key, x in values.items()})
            for each, result in zip(self._outputs, results, strict=True):
                views[each][...] = result.numpy()

        devices.enqueue(work, handle.stream)


MODULE = types.ModuleType("cudnn")
vars(MODULE).update(
    __version__="1.28.0",
    _pybind_module=types.SimpleNamespace(backend_graph=backend_graph, tensor=tensor),
    data_type=data_type,
    heur_mode=heur_mode,
    numerical_note=numerical_note,
    create_handle=create_handle,
    set_stream=set_stream,
    backend_version=backend_version,
)


def install(monkeypatch):
    vars(state).update(_fresh_state())
    monkeypatch.setitem(sys.modules, "cudnn", MODULE)
    monkeypatch.setattr("distrt._backends.cuda.cudnn._LIBRARIES", ())
