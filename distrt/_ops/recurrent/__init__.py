"""Recurrent networks, composed of products and elementwise ops. A split batch stays split.

The functions take the arguments of PyTorch's functions of the same names, which its layers call.
"""

from distrt._ops.recurrent.cells import gru_cell, lstm_cell, rnn_relu_cell, rnn_tanh_cell
from distrt._ops.recurrent.layers import gru, lstm, rnn_relu, rnn_tanh

__all__ = [
    "gru",
    "gru_cell",
    "lstm",
    "lstm_cell",
    "rnn_relu",
    "rnn_relu_cell",
    "rnn_tanh",
    "rnn_tanh_cell",
]
