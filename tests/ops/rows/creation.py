import numpy as np

from tests.ops.row import Row, bools, floats, ints


def beside(x):
    """The keywords that put a new tensor where `x` is, and in its layout."""
    if getattr(x, "is_global", False):
        return {"placement": x.placement, "sbp": x.sbp}
    return {"device": x.device}


def filled(m, x):
    at = beside(x)
    return (
        m.zeros(5, 3, **at),
        m.ones((1, 3), dtype=m.int8, **at),
        m.ones(size=(2, 0), **at),
        m.empty(5, 3, **at).fill_(2),
        m.full((5, 3), 2.5, **at),
        m.full((5, 3), 7, **at),
        m.full((5, 3), True, **at),
        m.full((5, 3), -1, dtype=m.uint8, **at),
        m.full((5, 3), -float("inf"), dtype=m.bfloat16, **at),
    )


def like(m, x):
    return (
        m.zeros_like(x),
        m.ones_like(x, dtype=m.float16),
        m.empty_like(x).zero_(),
        m.full_like(x, 2.5),
        x.new_zeros(2, 7),
        x.new_ones(3, dtype=m.bool),
        x.new_empty((4, 1)).fill_(3),
        x.new_full((), 4),
        x.new_tensor([[1, 2, 3]]),
    )


def windows(m, x):
    at = beside(x)
    return (
        m.hann_window(5, **at),
        m.hann_window(1, **at),
        m.hamming_window(4, False, dtype=m.float64, **at),
        m.kaiser_window(6, True, 5.0, **at),
    )


def gumbel(m, x):
    """The noise is small beside these logits, and does not change what a row adds up to."""
    softmax = m.nn.functional.gumbel_softmax
    return softmax(x * 1e5, hard=True, dim=0), softmax(x, tau=2).sum(1)


def ranges(m, x):
    at = beside(x)
    return (
        m.arange(7, **at),
        m.arange(9, -4, -3, **at),
        m.arange(0, 1, 0.15, **at),
        m.arange(2.0, end=2.0, **at),
        m.arange(2**53, 2**53 + 3, **at),
        m.arange(3, dtype=m.bfloat16, **at),
        m.linspace(-1, 2, 7, **at),
        m.linspace(4, 9, 1, **at),
        m.linspace(0, 10, 4, dtype=m.int64, **at),
        m.logspace(-1, 2, 5, base=2, **at),
    )


def eyes(m, x):
    return m.eye(3, **beside(x)), m.eye(5, 2, dtype=m.int32, **beside(x))


def data(m, x):
    at = beside(x)
    return (
        m.tensor([[1, 2.5], [True, 0]], **at),
        m.tensor(np.arange(6, dtype=np.int16).reshape(2, 3).T, **at),
        m.tensor([[1.5, -2.5]], dtype=m.int32, **at),
        m.as_tensor(x, dtype=m.float64),
    )


def certain(m, x):
    """The random ops, with parameters that leave one outcome."""
    peak = (x == x.amax(-1, keepdim=True)).float()
    return (
        m.bernoulli(peak),
        x.new_zeros(5, 3).bernoulli_(peak),
        x.new_zeros(5, 3).bernoulli_(1.0),
        m.multinomial(peak, 1),
        peak.multinomial(2, replacement=True),
        m.normal(x, x.new_zeros(3)),
    )


def supports(m, x):
    """The shapes, dtypes and ranges of the draws, whose values are each library's own."""
    at = beside(x)
    return (
        m.rand(5, 3, **at).floor(),
        m.rand_like(x, dtype=m.float16).floor(),
        m.randn(5, 3, **at) * 0,
        m.randn_like(x) * 0,
        m.randint(3, 4, (5, 3), **at),
        m.randint_like(x, 3, 4),
        m.randperm(5, device=x.device).sort().values,
        x.clone().uniform_(2, 3).floor(),
        x.clone().normal_(2, 0),
        x.clone().exponential_().sign(),
        x.clone().random_(-2, -1),
    )


def dropouts(m, x):
    functional = m.nn.functional
    return (
        functional.dropout(x, 1.0) + x,
        functional.dropout(x, 0.5, training=False),
        functional.dropout1d(x, 1.0),
        functional.dropout2d(x[None, None], 1.0),
        functional.dropout3d(x[None, None], 1.0),
    )


LIKE = (
    *("ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"),
)

DRAWS = (
    *("rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    *("uniform_", "normal_", "exponential_", "random_"),
)

ROWS = [
    Row("full", filled, bools(5, 3), covers=("zeros", "ones", "empty")),
    Row("zeros_like", like, floats(5, 3), covers=LIKE),
    Row("zeros_like:integers", like, ints(5, 3, dtype=np.int32)),
    Row("arange", ranges, bools(5), covers=("linspace", "logspace")),
    Row("eye", eyes, bools(5, 3)),
    Row("tensor", data, floats(5, 3), covers=("as_tensor",)),
    Row(
        "fill_",
        lambda m, x: (x.clone().fill_(2) * x, x.clone().zero_() + x),
        floats(5, 3),
        covers=("zero_",),
    ),
    Row("fill_:tensor", lambda m, x, value: x.clone().fill_(value) * x, floats(5, 3), floats()),
    Row(
        "bernoulli",
        certain,
        floats(5, 3),
        constant=True,
        covers=("bernoulli_", "multinomial", "normal"),
    ),
    Row("rand", supports, floats(5, 3), constant=True, covers=DRAWS),
    Row("dropout", dropouts, floats(5, 3), covers=("dropout1d", "dropout2d", "dropout3d")),
    Row("hann_window", windows, bools(5), covers=("hamming_window", "kaiser_window")),
    Row("scalar_tensor", lambda m, x: m.scalar_tensor(2, **beside(x)), bools()),
    Row("gumbel_softmax", gumbel, floats(5, 3), constant=True),
]
