import ml_dtypes
import numpy as np

from tests.ops.row import Row, bools, floats, ints


def low(name, function, *inputs, **options):
    return Row(name, function, *inputs, autocast="low", **options)


def einsum(name, equation, *shapes):
    inputs = [floats(*shape) for shape in shapes]
    return low(f"einsum:{name}", lambda m, *operands: m.einsum(equation, *operands), *inputs)


def linear(m, *inputs):
    return m.nn.functional.linear(*inputs)


def in_place(m, bias, a, b):
    return (
        bias[0].clone().addmm_(a[0], b[0], beta=2),
        bias.clone().baddbmm_(a, b),
        bias[0, :, 0].clone().addmv_(a[0], b[0, :, 0], alpha=-1),
    )


ROWS = [
    low("matmul", lambda m, a, b: m.matmul(a, b), floats(5, 3), floats(3, 2)),
    low(
        "matmul:vectors",
        lambda m, a, v: (a @ v, v @ a.transpose(1, 2), v.__rmatmul__(v)),
        floats(2, 5, 3),
        floats(3),
        covers=["__matmul__", "__rmatmul__"],
    ),
    low("matmul:stack by matrix", lambda m, a, b: a @ b, floats(3, 5, 2), floats(2, 3)),
    low("matmul:matrix by stack", lambda m, a, b: a @ b, floats(5, 3), floats(2, 3, 3)),
    low("matmul:broadcast", lambda m, a, b: a @ b, floats(3, 1, 2, 5), floats(2, 5, 1)),
    low("matmul:empty", lambda m, a, b: (a @ b, b @ a), floats(3, 0), floats(0, 3)),
    low(
        "matmul:expanded",
        lambda m, a, b: a.expand(3, 5) @ b[::2].expand(2, 5, 3),
        floats(1, 5),
        floats(9, 1),
    ),
    Row("matmul:integers", lambda m, a, b: a @ b, *[ints(2, 3, 3, dtype=np.int32)] * 2),
    Row(
        "matmul:bfloat16",
        lambda m, a, b: a @ b,
        floats(5, 3, dtype=ml_dtypes.bfloat16),
        floats(3, 2, dtype=ml_dtypes.bfloat16),
        autocast=False,
    ),
    low(
        "mm",
        lambda m, a, b: (m.mm(a, b), m.mv(a, b[:, 0])),
        floats(5, 3),
        floats(3, 1),
        covers=["mv"],
    ),
    low("bmm", lambda m, a, b: m.bmm(a, b), floats(3, 2, 5), floats(3, 5, 2)),
    Row(
        "dot", lambda m, a, b: (m.dot(a, b), m.outer(a, b)), floats(5), floats(5), covers=["outer"]
    ),
    low("linear", linear, floats(5, 3), floats(2, 3), floats(2)),
    low("linear:sequences", linear, floats(3, 2, 5), floats(3, 5), floats(3)),
    low(
        "linear:vectors",
        lambda m, x, w: (linear(m, x, w), linear(m, w, x)),
        floats(5),
        floats(3, 5),
    ),
    low(
        "addmm",
        lambda m, c, a, b: (m.addmm(c, a, b), c.addmm(a, b, beta=0.5, alpha=-2)),
        floats(5, 1),
        floats(5, 3),
        floats(3, 2),
    ),
    low(
        "addmm:beta 0",
        lambda m, c, a, b: m.addmm(c, a, b, beta=0),
        np.float32([np.nan, 1]),
        floats(5, 3),
        floats(3, 2),
    ),
    Row(
        "addmm_",
        in_place,
        floats(2, 3, 2),
        floats(2, 3, 5),
        floats(2, 5, 2),
        covers=["baddbmm_", "addmv_"],
    ),
    low(
        "baddbmm",
        lambda m, c, a, b: (m.baddbmm(c, a, b, beta=2), c.baddbmm(a, b, alpha=0.5)),
        floats(2, 2),
        floats(3, 2, 5),
        floats(3, 5, 2),
    ),
    low("addmv", lambda m, c, a, b: m.addmv(c, a, b), floats(), floats(5, 3), floats(3)),
    einsum("scores", "bqhd,bkhd->bhqk", (3, 2, 2, 3), (3, 5, 2, 3)),
    einsum("values", "bhqk, bkhd -> bqhd", (3, 2, 2, 5), (3, 5, 2, 3)),
    einsum("ellipsis", "...ji,...jA", (2, 1, 3, 2), (3, 3, 5)),
    einsum("summed ellipsis", "...i,i->i", (2, 3, 5), (5,)),
    einsum("broadcast", "ij,jkl->ki", (5, 1), (3, 2, 2)),
    einsum("chain", "ij,kl,jk,l,->i", (5, 3), (2, 3), (3, 2), (3,), ()),
    einsum("diagonals", "iji,jkk->ik", (3, 2, 3), (2, 2, 2)),
    low(
        "einsum:one operand",
        lambda m, x: (m.einsum("ii", x), m.einsum("ji", [x]), m.einsum(x, [0, ...], [...])),
        floats(3, 3),
    ),
    Row(
        "einsum:integers",
        lambda m, x, mask: (m.einsum("ij->j", x), m.einsum("ij,j->ji", x, mask)),
        ints(5, 3, dtype=np.int32),
        bools(3),
    ),
    Row(
        "tensordot",
        lambda m, a, b: (
            m.tensordot(a, b),
            m.tensordot(a, b, ([2, 0], [1, -1])),
            m.tensordot(a, b, 0),
        ),
        floats(2, 3, 5),
        floats(3, 5, 2),
    ),
]
