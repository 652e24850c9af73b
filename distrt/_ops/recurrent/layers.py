"""Stacks of recurrent layers, over sequences of one length or packed ones of several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._ops import dropout as dropouts
from distrt._ops.arguments import checked_count, tensor_argument
from distrt._ops.conversion import Contiguous
from distrt._ops.products.linear import linear
from distrt._ops.recurrent.cells import GRU, LSTM, RNN_RELU, RNN_TANH, Cell, State, Weights, lowered
from distrt._ops.recurrent.packing import checked_batch_sizes
from distrt._ops.shaping import cat, stack


def _grouped(cell: Cell, params: Sequence[Tensor], has_biases: bool, count: int) -> list[Weights]:
    """The flat list `params` as the weights of `count` layers and directions."""
    names = ["w_ih", "w_hh", *["b_ih", "b_hh"] * bool(has_biases)]
    if cell is LSTM and len(params) == count * (len(names) + 1):
        names.append("w_hr")
    if len(params) != count * len(names):
        raise RuntimeError(
            f"{cell.name}: params must have {', '.join(names)} for each of {count} layers and "
            f"directions, but it has {len(params)} tensors."
        )
    tensors = (tensor_argument(cell.name, each, "each of params") for each in params)
    return [Weights(**{name: next(tensors) for name in names}) for _ in range(count)]


def _scan(
    cell: Cell, steps: Sequence[Tensor], state: State, weights: Weights
) -> tuple[list[Tensor], State]:
    """The output of each step, and the last state. A step with fewer rows advances only those."""
    # ZeRO-3 gathers a parameter at each use, so the steps share one gathered copy.
    used = {"w_hh": weights.w_hh, "b_hh": weights.b_hh, "w_hr": weights.w_hr}
    copies = {name: apply(Contiguous, each) for name, each in used.items() if each is not None}
    weights = weights._replace(**copies)
    outputs = []
    for from_input in steps:
        rows = len(from_input)
        if rows == len(state[0]):
            state = new = cell.step(from_input, state, weights)
        else:
            new = cell.step(from_input, tuple(each[:rows] for each in state), weights)
            state = tuple(cat([a, b[rows:]]) for a, b in zip(new, state, strict=True))
        outputs.append(new[0])
    return outputs, state


def _layers(
    cell: Cell,
    x: Tensor,
    batch_sizes: list[int] | None,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`x` is (time, batch, features), or with `batch_sizes` the rows of one step after another."""
    directions = (1, -1) if bidirectional else (1,)
    count = checked_count(cell.name, "num_layers", num_layers) * len(directions)
    initial = tuple(map(lowered, cell.state(hx)))
    if any(each.ndim != 3 or len(each) != count for each in initial):
        raise RuntimeError(
            f"{cell.name}: hx must be ({count}, batch, features) for {count} layers and "
            f"directions, not {' and '.join(str(each._spec.shape) for each in initial)}."
        )
    starts = zip(_grouped(cell, params, has_biases, count), *initial, strict=True)
    finals = []
    for layer in range(num_layers):
        if layer:
            x = dropouts.dropout(x, dropout, train)
        halves = []
        for direction in directions:
            weights, *state = next(starts)
            # The input's share of the gates is one product for all steps.
            gates = linear(x, weights.w_ih, weights.b_ih)
            steps = gates.unbind() if batch_sizes is None else gates.split(batch_sizes)
            cell.check(len(steps[0]), tuple(state), weights)
            outputs, final = _scan(cell, steps[::direction], tuple(state), weights)
            halves.append((stack if batch_sizes is None else cat)(outputs[::direction]))
            finals.append(final)
        x = cat(halves, -1) if bidirectional else halves[0]
    return x, *map(stack, zip(*finals, strict=True))


def _padded(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    time = 1 if batch_first else 0
    if tensor_argument(cell.name, input).ndim != 3 or not input.shape[time]:
        raise RuntimeError(
            f"{cell.name}: the input must have 3 dimensions and at least one time step, but its "
            f"shape is {input._spec.shape}."
        )
    settings = has_biases, num_layers, dropout, train, bidirectional
    output, *final = _layers(cell, input.transpose(0, time), None, hx, params, *settings)
    return output.transpose(0, time), *final


def _packed(
    cell: Cell, data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    if tensor_argument(cell.name, data, "data").ndim != 2:
        raise RuntimeError(
            f"{cell.name}: packed data must be (rows, features), not {data._spec.shape}."
        )
    return _layers(cell, data, checked_batch_sizes(cell.name, data, batch_sizes), *args, **kwargs)


def run_layers(cell: Cell, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Pick one of the two signatures that `lstm` describes."""
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    is_packed = isinstance(second, Tensor) and not second.dtype.is_floating_point
    return (_packed if is_packed else _padded)(cell, *args, **kwargs)


def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """What `nn.LSTM` computes: the outputs, the last hidden states and the last cell states.

    It is called in one of two ways, of which the second is for a `PackedSequence`:

        lstm(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)
        lstm(data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)

    `params` lists the layer's parameters in their order.

    >>> x, h, params = flow.ones(5, 2, 3), flow.zeros(1, 2, 3), [flow.ones(12, 3)] * 2
    >>> flow.lstm(x, (h, h), params, False, 1, 0.0, False, False, False)[0].shape
    distrt.Size([5, 2, 3])
    """
    return run_layers(LSTM, *args, **kwargs)


def gru(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """What `nn.GRU` computes, from the arguments of `lstm`: the outputs and the last states.

    >>> x, h, params = flow.ones(2, 1, 1), flow.ones(1, 1, 1), [flow.zeros(3, 1)] * 2
    >>> flow.gru(x, h, params, False, 1, 0.0, False, False, False)[0].tolist()
    [[[0.5]], [[0.25]]]
    """
    return run_layers(GRU, *args, **kwargs)


def rnn_tanh(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """What `nn.RNN` computes, from the arguments of `lstm`: the outputs and the last states.

    >>> x, h, params = flow.ones(5, 2, 3), flow.zeros(1, 2, 3), [flow.ones(3, 3)] * 2
    >>> flow.rnn_tanh(x, h, params, False, 1, 0.0, False, False, False)[1].shape
    distrt.Size([1, 2, 3])
    """
    return run_layers(RNN_TANH, *args, **kwargs)


def rnn_relu(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """`rnn_tanh` with ReLU in place of tanh.

    >>> x, h, params = flow.ones(2, 1, 1), flow.zeros(1, 1, 1), [flow.ones(1, 1)] * 2
    >>> flow.rnn_relu(x, h, params, False, 1, 0.0, False, False, False)[0].tolist()
    [[[1.0]], [[2.0]]]
    """
    return run_layers(RNN_RELU, *args, **kwargs)
