import functools

import torch

from tests.ops.row import Row, floats, positive

small = functools.partial(floats, low=-1.0, high=1.0)


def weights(gates, inputs, hidden):
    rows = gates * hidden
    return small(rows, inputs), small(rows, hidden), small(rows), small(rows)


def projected(m, x, h, c, *params):
    # PyTorch warns that oneDNN has no projections.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return m.lstm(x, (h, c), params, True, 1, 0.0, False, False, True)


ROWS = [
    Row(
        "lstm",
        projected,
        *(small(3, 2, 2), small(1, 3, 2), small(1, 3, 3)),
        *(small(12, 2), small(12, 2), small(12), small(12), small(2, 3)),
        autocast="low",
    ),
    Row(
        "gru",
        lambda m, x, h, *params: m.gru(x, h, params, False, 1, 0.0, False, True, False),
        *(small(2, 3, 2), small(2, 3, 2), *weights(3, 2, 2)[:2] * 2),
        autocast="low",
    ),
    Row(
        "rnn_tanh",
        lambda m, x, h, *params: (
            *m.rnn_tanh(x, h, params * 2, True, 2, 0.5, False, False, False),
            *m.rnn_relu(x, h[:1], params, True, 1, 0.0, True, False, False),
        ),
        *(small(2, 3, 2), small(2, 3, 2), *weights(1, 2, 2)),
        autocast="low",
        covers=["rnn_relu"],
    ),
    Row(
        "lstm_cell",
        lambda m, x, h, c, *params: m.lstm_cell(x, (h, c), *params),
        *(small(3, 5), small(3, 2), small(3, 2), *weights(4, 5, 2)),
        autocast="low",
    ),
    Row(
        "gru_cell",
        lambda m, x, h, w, v: (
            m.gru_cell(x, h, w, v),
            m.rnn_tanh_cell(x, h, w[:2], v[:2]),
            m.rnn_relu_cell(x, h, w[:2], v[:2]),
        ),
        *(small(3, 5), small(3, 2), *weights(3, 5, 2)[:2]),
        autocast="low",
        covers=["rnn_tanh_cell", "rnn_relu_cell"],
    ),
    Row(
        "norm_except_dim",
        lambda m, v, g: (
            m._weight_norm(v, g),
            m._weight_norm(v, g[0, 0, 0], -1),
            m._weight_norm(v, m.norm_except_dim(v, 1, 1), 1),
            m.norm_except_dim(v[0, 0]),
        ),
        *(floats(3, 2, 5), positive(3, 1, 1)),
        autocast=False,
        # PyTorch's second derivative of `_weight_norm` takes the norms for constants.
        twice=False,
    ),
]
