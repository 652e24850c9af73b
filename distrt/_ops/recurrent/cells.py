"""One time step of each kind of recurrent network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as
from distrt._ops.arguments import tensor_argument
from distrt._ops.products.linear import linear

#: The hidden state, and for an LSTM the cell state after it.
State = tuple[Tensor, ...]


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    #: An LSTM's projection of its hidden state.
    w_hr: Tensor | None = None


class Cell(NamedTuple):
    """A kind of recurrent network."""

    name: str
    gates: int
    #: The number of tensors in its `State`.
    states: int
    #: The next state, from the input's and the hidden state's terms of the gates, and the state.
    update: Callable[[Tensor, Tensor, State], State]

    def step(self, from_input: Tensor, state: State, weights: Weights) -> State:
        """The next state. `from_input` is the input after `w_ih` and `b_ih`."""
        state = self.update(from_input, linear(state[0], weights.w_hh, weights.b_hh), state)
        return state if weights.w_hr is None else (linear(state[0], weights.w_hr), *state[1:])

    def state(self, hx: Tensor | Sequence[Tensor]) -> State:
        """The argument `hx` as a `State`."""
        given = tuple(hx) if self.states > 1 and isinstance(hx, Sequence) else (hx,)
        if len(given) != self.states:
            raise TypeError(f"{self.name}: hx must be a pair of a hidden state and a cell state.")
        return tuple(tensor_argument(self.name, each, "hx") for each in given)

    def check(self, batch: int, state: State, weights: Weights) -> None:
        """Refuse a state that does not fit the batch and the weights, even if it broadcasts."""
        rows, size = weights.w_hh.shape
        wanted = [(batch, size), (batch, rows // self.gates)][: self.states]
        found = [each._spec.shape for each in state]
        if found != wanted:
            raise RuntimeError(
                f"{self.name}: for this input and these weights, hx must have the (batch, "
                f"features) {' and '.join(map(str, wanted))}, not {' and '.join(map(str, found))}."
            )


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, 1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x_reset, x_keep, x_new = from_input.chunk(3, 1)
    h_reset, h_keep, h_new = from_hidden.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_keep + h_keep).sigmoid() * (state[0] - new),)


LSTM = Cell("lstm", 4, 2, _lstm)
GRU = Cell("gru", 3, 1, _gru)
RNN_TANH = Cell("rnn_tanh", 1, 1, lambda x, h, state: ((x + h).tanh(),))
RNN_RELU = Cell("rnn_relu", 1, 1, lambda x, h, state: ((x + h).relu(),))


@autocast_as(Autocast.LOW)
def lowered(tensor: Tensor) -> Tensor:
    """A state in the dtype that autocast gives the products, so that all steps have one dtype."""
    return tensor


def run_cell(cell: Cell, input: Tensor, hx: Tensor | Sequence[Tensor], weights: Weights) -> State:
    if tensor_argument(cell.name, input).ndim != 2:
        raise RuntimeError(
            f"{cell.name}: a cell's input must be (batch, features), not {input._spec.shape}."
        )
    state = tuple(map(lowered, cell.state(hx)))
    cell.check(len(input), state, weights)
    return cell.step(linear(input, weights.w_ih, weights.b_ih), state, weights)


def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> State:
    """One step of `nn.LSTMCell`: the next hidden state and cell state.

    >>> x, w = flow.zeros(1, 1), flow.ones(4, 1)
    >>> flow.lstm_cell(x, (x, x + 2), w, w)[1].tolist()
    [[1.0]]
    """
    return run_cell(LSTM, input, hx, Weights(w_ih, w_hh, b_ih, b_hh))


def gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """One step of `nn.GRUCell`: the next hidden state.

    >>> flow.gru_cell(flow.ones(1, 1), flow.ones(1, 1), *flow.zeros(2, 3, 1)).tolist()
    [[0.5]]
    """
    return run_cell(GRU, input, hx, Weights(w_ih, w_hh, b_ih, b_hh))[0]


def rnn_tanh_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """One step of `nn.RNNCell`: the next hidden state.

    >>> flow.rnn_tanh_cell(*flow.zeros(4, 1, 1)).tolist()
    [[0.0]]
    """
    return run_cell(RNN_TANH, input, hx, Weights(w_ih, w_hh, b_ih, b_hh))[0]


def rnn_relu_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """One step of `nn.RNNCell` with ReLU: the next hidden state.

    >>> flow.rnn_relu_cell(*flow.ones(4, 1, 1)).tolist()
    [[2.0]]
    """
    return run_cell(RNN_RELU, input, hx, Weights(w_ih, w_hh, b_ih, b_hh))[0]
