"""Seeded random programs of the ops that fusion groups, with others that it must work around."""

import random

import numpy as np

import distrt as flow
import distrt.nn.functional as F


def _halves(x, dim):
    middle = x.shape[dim] // 2
    return x.narrow(dim, 0, middle), x.narrow(dim, middle, x.shape[dim] - middle)


def _rotated(x, dim):
    first, second = _halves(x, dim)
    return flow.cat([-second, first], dim)


def _by_heads(x, y):
    """Works on (batch, heads, tokens, size), as attention's callers do."""
    heads = 2 if x.shape[-1] % 2 == 0 else 1
    x, y = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (x, y))
    return (
        (x * y.mean(-1, keepdim=True) + _rotated(y, -1)).transpose(1, 2).reshape(*x.shape[::2], -1)
    )


def _interleaved(x, y):
    count = x.shape[-1] // 2
    even, odd = x[..., : 2 * count : 2], y[..., 1 : 2 * count : 2]
    pairs = flow.stack([even - odd, even + odd], -1).flatten(-2)
    return F.pad(pairs, (0, x.shape[-1] % 2), value=0.5)


def _written(x, y):
    """Reads a value, changes a part of it in place, and reads it again."""
    value = x + 0.5
    before = value + y
    value[:, 1:].sub_(y[:, 1:])
    return before - value


def _softmax(x):
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


#: Each takes two tensors of the program's shape, a row and a column, and returns that shape. They
#: keep their results near 1, so that rounding errors do not grow.
EXACT_STEPS = (
    lambda x, y, row, column: (x + y) * 0.5,
    lambda x, y, row, column: x * y.clamp(-1, 1),
    lambda x, y, row, column: x * row + column,
    lambda x, y, row, column: x / (y.abs() + 1),
    lambda x, y, row, column: (x * x + 1).sqrt() - row,
    lambda x, y, row, column: (x - column).relu(),
    lambda x, y, row, column: flow.where(x > y, x, -y),
    lambda x, y, row, column: x.masked_fill(row < 0, 0.25),
    lambda x, y, row, column: x.flip(1),
    lambda x, y, row, column: _rotated(x, -1) * row + y,
    lambda x, y, row, column: _rotated(x, 1) + y,
    lambda x, y, row, column: F.pad(x[:, :-1], (0, 0, 1, 0)) - y,
    lambda x, y, row, column: (x.transpose(0, 1) * 2).contiguous().transpose(0, 1) - y,
    lambda x, y, row, column: x[:, :1].expand_as(y) + y,
    lambda x, y, row, column: _interleaved(x, y),
    lambda x, y, row, column: _written(x, y),
)
CASTS = (lambda x, *_: x.bfloat16(), lambda x, *_: x.half(), lambda x, *_: x.float())
ROUNDED_STEPS = (
    lambda x, y, row, column: F.silu(x) * y.tanh(),
    lambda x, y, row, column: F.gelu(x + row),
    lambda x, y, row, column: x.sin() + y.sigmoid(),
    lambda x, y, row, column: (x * x + 1).log(),
    lambda x, y, row, column: x * flow.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1) * row,
    lambda x, y, row, column: x - y.mean(-1, keepdim=True),
    lambda x, y, row, column: x - y.amin(-1, keepdim=True).detach(),
    lambda x, y, row, column: x + y.mean((0, 1)),
    lambda x, y, row, column: x + y.mean(1, keepdim=True),
    lambda x, y, row, column: _softmax(x) + y,
    lambda x, y, row, column: _by_heads(x, y),
    lambda x, y, row, column: (x @ (row.unsqueeze(1) * row / row.shape[0]).to(x.dtype)).tanh(),
)


def random_program(seed, steps=EXACT_STEPS + CASTS + ROUNDED_STEPS, length=10, *, backward=True):
    """A function of the `random_inputs`, which returns some values and the inputs' gradients."""

    def program(*inputs):
        choices = random.Random(seed)
        inputs = [each.detach().requires_grad_(backward) for each in inputs]
        *known, row, column = inputs
        for _ in range(length):
            x, y = choices.choice(known[-2:]), choices.choice(known)
            known.append(choices.choice(steps)(x, y, row, column))
        results = [known[-1], choices.choice(known[2:])]
        if backward:
            weights = [each.detach() * 0.5 for each in results]
            grads = flow.autograd.grad(results, inputs, weights, allow_unused=True)
            results += [grad for grad in grads if grad is not None]
        return [each.detach() for each in results]

    return program


def random_inputs(seed, shape):
    """NumPy arrays: two of `shape`, a row and a column."""
    rng = np.random.default_rng(seed)
    shapes = shape, shape, shape[-1:], (*shape[:-1], 1)
    return [rng.standard_normal(each, np.float32) for each in shapes]
