"""Recurrent layers, and the cells that compute one step of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.spec import make_spec
from distrt._ops.arguments import checked_count, tensor_argument
from distrt._ops.creation import empty
from distrt._ops.creation.filled import filled
from distrt._ops.creation.options import DeviceLike
from distrt._ops.recurrent import cells
from distrt._ops.recurrent.cells import Cell, State, Weights, run_cell
from distrt._ops.recurrent.layers import run_layers
from distrt.nn import init
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter
from distrt.nn.utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_ELMAN_CELLS = {"tanh": cells.RNN_TANH, "relu": cells.RNN_RELU}


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """Zeros that every rank holds whole, so that they fit any split of the batch."""
    return filled(make_spec(shape, like.dtype, like._spec.layout.replicated()), 0)


class _Recurrent(Module):
    #: The settings that `repr` shows unless they have these values.
    _defaults: ClassVar[dict[str, object]] = {"bias": True}

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size = checked_count(type(self).__name__, "input_size", input_size)
        self.hidden_size = checked_count(type(self).__name__, "hidden_size", hidden_size)
        self.bias = bias

    @property
    def _cell(self) -> Cell:
        if self.nonlinearity not in _ELMAN_CELLS:
            raise ValueError(
                f"{type(self).__name__}: nonlinearity must be 'tanh' or 'relu', not "
                f"{self.nonlinearity!r}."
            )
        return _ELMAN_CELLS[self.nonlinearity]

    def _add_weights(self, suffix: str, inputs: int, projection: int, **options: Any) -> list[str]:
        """Register the parameters of one layer in one direction, and return their names."""
        rows = self._cell.gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, projection or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if projection:
            shapes["weight_hr"] = (projection, self.hidden_size)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, Parameter(empty(shape, **options)))
        return [name + suffix for name in shapes]

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _is_batch(self, input: Tensor, ndim: int) -> bool:
        """Whether `input` has all `ndim` dimensions, and not one fewer."""
        name = type(self).__name__
        if tensor_argument(name, input).ndim not in (ndim - 1, ndim):
            raise ValueError(
                f"{name}: the input must have {ndim} dimensions, or {ndim - 1} without a batch, "
                f"but its shape is {tuple(input.shape)}."
            )
        return input.ndim == ndim

    def _hx(self, state: Sequence[Tensor]) -> Any:
        """`state` as callers give and get it: a pair for an LSTM, and otherwise one tensor."""
        return tuple(state) if self._cell.states > 1 else state[0]

    def extra_repr(self) -> str:
        values = {name: vars(self).get(name, usual) for name, usual in self._defaults.items()}
        shown = [f"{key}={value}" for key, value in values.items() if value != self._defaults[key]]
        return ", ".join([str(self.input_size), str(self.hidden_size), *shown])


class _Layers(_Recurrent):
    _defaults: ClassVar[dict[str, object]] = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be from 0 to 1, not {dropout}.")
        if proj_size and not (self._cell is cells.LSTM and 0 < proj_size < hidden_size):
            raise ValueError(
                f"{name}: proj_size is {proj_size}, but it must be 0, or in an LSTM less than "
                f"hidden_size {hidden_size}."
            )
        self.num_layers = checked_count(name, "num_layers", num_layers)
        self.batch_first, self.dropout = batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        endings = ("", "_reverse") if bidirectional else ("",)
        sizes = [input_size, *[(proj_size or hidden_size) * len(endings)] * (num_layers - 1)]
        self._weight_names = [
            self._add_weights(f"_l{layer}{ending}", size, proj_size, device=device, dtype=dtype)
            for layer, size in enumerate(sizes)
            for ending in endings
        ]
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer in each direction."""
        return [[getattr(self, name) for name in names] for names in self._weight_names]

    def flatten_parameters(self) -> None:
        """Does nothing. In PyTorch it arranges the weights for cuDNN, which is not used here."""

    def _zero_state(self, like: Tensor, batch: int) -> State:
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: self._cell.states]
        return tuple(_zeros(like, len(self._weight_names), batch, size) for size in sizes)

    def _arguments(self, state: State) -> tuple[Any, ...]:
        params = [each for weights in self.all_weights for each in weights]
        settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        return self._hx(state), params, *settings

    def _forward_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        data, batch_sizes, order, inverse = input
        if hx is None:
            state = self._zero_state(data, batch_sizes.tolist()[0])
        else:
            state = _reordered(self._cell.state(hx), order)
        output, *final = run_layers(self._cell, data, batch_sizes, *self._arguments(state))
        return input._replace(data=output), self._hx(_reordered(final, inverse))

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        is_batch, dim = self._is_batch(input, 3), 0 if self.batch_first else 1
        x = input if is_batch else input.unsqueeze(dim)
        if hx is None:
            state = self._zero_state(x, x.shape[dim])
        else:
            state = tuple(each if is_batch else each.unsqueeze(1) for each in self._cell.state(hx))
        output, *final = run_layers(self._cell, x, *self._arguments(state), self.batch_first)
        if not is_batch:
            output, final = output.squeeze(dim), [each.squeeze(1) for each in final]
        return output, self._hx(final)


def _reordered(state: Sequence[Tensor], order: Tensor | None) -> State:
    """`state` with its batch in `order`."""
    if order is None:
        return tuple(state)
    if any(each.shape[1:2] != order.shape for each in state):
        raise RuntimeError(f"hx must have one row for each of the {len(order)} packed sequences.")
    return tuple(each.index_select(1, order) for each in state)


class LSTM(_Layers):
    """Long short-term memory over (time, batch, features). A split batch stays split.

    A call takes the input and, unless they are zeros, the first (hidden state, cell state). It
    returns the last layer's outputs and the last such pair.

    >>> output, (h, c) = flow.nn.LSTM(3, 4, 2, bidirectional=True)(flow.ones(5, 1, 3))
    >>> output.shape, h.shape
    (distrt.Size([5, 1, 8]), distrt.Size([4, 1, 4]))
    """

    _cell = cells.LSTM


class GRU(_Layers):
    """Gated recurrent units. It is called like `LSTM`, but its state is one tensor.

    >>> flow.nn.GRU(3, 4, batch_first=True)(flow.ones(2, 5, 3))[1].shape
    distrt.Size([1, 2, 4])
    """

    _cell = cells.GRU


class RNN(_Layers):
    """An Elman network with tanh or ReLU. Its other arguments and its calls are those of `GRU`.

    >>> flow.nn.RNN(3, 4, nonlinearity="relu")(flow.ones(5, 3))[0].shape
    distrt.Size([5, 4])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class _Step(_Recurrent):
    _defaults: ClassVar[dict[str, object]] = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, 0, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        is_batch = self._is_batch(input, 2)
        x = input if is_batch else input.unsqueeze(0)
        if hx is None:
            state = (_zeros(x, len(x), self.hidden_size),) * self._cell.states
        else:
            state = tuple(each if is_batch else each.unsqueeze(0) for each in self._cell.state(hx))
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        state = run_cell(self._cell, x, self._hx(state), weights)
        return self._hx(state if is_batch else [each.squeeze(0) for each in state])


class LSTMCell(_Step):
    """One step of `LSTM`, from (batch, features) to the next hidden state and cell state.

    >>> flow.nn.LSTMCell(3, 4)(flow.ones(2, 3))[1].shape
    distrt.Size([2, 4])
    """

    _cell = cells.LSTM


class GRUCell(_Step):
    """One step of `GRU`, from (batch, features) to the next hidden state.

    >>> flow.nn.GRUCell(3, 4)(flow.ones(2, 3), flow.zeros(2, 4)).shape
    distrt.Size([2, 4])
    """

    _cell = cells.GRU


class RNNCell(_Step):
    """One step of `RNN`, from (batch, features) to the next hidden state.

    >>> flow.nn.RNNCell(3, 4)(flow.ones(3)).shape
    distrt.Size([4])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)
