import ml_dtypes
import numpy as np

from tests.ops.row import Row, bools, floats, ints


def write_through_views(m, x, y):
    base = x.clone()
    view = base.permute(1, 0).reshape(3, 2, 2)
    view.mul_(y)
    base.add_(1)
    return base, view


def write_through_pieces(m, x, y):
    base = x.clone()
    row, band, diagonal = base[1], base[:4, 1:].t(), base.diagonal(-1)
    band[0].mul_(y[:4])
    diagonal.add_(y[2:])
    base.narrow(0, 3, 2).unsqueeze(0).mul_(2)
    return base, row, band, diagonal


def change_in_place(m, x):
    y = x.clone()
    y.unsqueeze_(0).transpose_(1, 3).squeeze_().t_()
    return y.mul_(2), x.clone().tril_(-1), x.clone().triu_()


def other_dtypes(m, *tensors):
    return [
        result
        for x in tensors
        for result in (
            x[1],
            x.flip(0).roll(1, 1).tril(),
            m.cat([x, x]).repeat(1, 2),
            m.nn.functional.pad(x, (1, 0, 0, 1), value=1),
            x.diagonal(),
        )
    ]


def pad(mode, *margins, **options):
    return lambda m, x: [m.nn.functional.pad(x, each, mode, **options) for each in margins]


ROWS = [
    Row("reshape", lambda m, x: m.reshape(x, (2, 6, -1)), floats(12, 5)),
    Row("reshape:merge", lambda m, x: x.reshape(1, -1, 3), floats(4, 1, 5, 3)),
    Row("reshape:write", write_through_views, floats(4, 3), floats(2, 2)),
    Row(
        "view",
        lambda m, x: (x.view(5, 2, 2), x.view(-1), x.view_as(x[0]), x.mT.reshape_as(x)),
        floats(1, 5, 4),
        covers=["view_as", "reshape_as", "mT"],
    ),
    Row(
        "flatten",
        lambda m, x: (m.flatten(x, 1), x.flatten(0, 1), m.unflatten(x, 0, (-1, 2)), m.ravel(x)),
        floats(4, 3, 2),
        covers=["unflatten", "ravel"],
    ),
    Row(
        "reshape:empty",
        lambda m, x: (x.reshape(3, 0, 2), x.t().unsqueeze(0), x[:, :1].expand(0, 4), x.flip(0)),
        floats(0, 3),
    ),
    Row(
        "reshape:scalar",
        lambda m, x: (x.flatten(), x[None], x[...], x.t(), x.squeeze(0), x.flip(0), x.roll(1)),
        floats(),
    ),
    Row("permute", lambda m, x: m.permute(x, (2, 0, 1)), floats(5, 2, 3)),
    Row(
        "transpose",
        lambda m, x: (m.transpose(x, 0, -1), m.swapaxes(x, 1, 0), x.swapdims(1, 1), x[0].T),
        floats(5, 2, 3),
        covers=["swapaxes", "swapdims", "T", "t"],
    ),
    Row(
        "movedim",
        lambda m, x: (m.movedim(x, 0, -1), x.moveaxis((2, 0), (0, 1))),
        floats(5, 2, 3),
        covers=["moveaxis"],
    ),
    Row(
        "squeeze",
        lambda m, x: (m.squeeze(x), x.squeeze(0), x.squeeze((1, 2)), m.unsqueeze(x, -2)),
        floats(1, 5, 1),
        covers=["unsqueeze"],
    ),
    Row(
        "squeeze_",
        change_in_place,
        floats(5, 1, 3),
        covers=["unsqueeze_", "transpose_", "t_", "tril_", "triu_"],
    ),
    Row("expand", lambda m, x: x.expand(2, -1, 3), floats(5, 1)),
    Row(
        "broadcast_tensors",
        lambda m, x, y: (*m.broadcast_tensors(x, y), m.broadcast_to(y, (2, 3)), y[:1].expand_as(x)),
        floats(5, 1),
        floats(3),
        covers=["broadcast_to", "expand_as"],
    ),
    Row(
        "meshgrid",
        lambda m, x, y: (*m.meshgrid(x, y, indexing="ij"), *m.meshgrid([x, y, x], indexing="xy")),
        floats(5),
        floats(3),
    ),
    Row("contiguous", lambda m, x: x.permute(1, 0).contiguous(), floats(5, 3)),
    Row(
        "narrow",
        lambda m, x: (m.narrow(x, 0, -4, 3), x.narrow(1, 3, 0), m.select(x, 1, -1), x.select(0, 2)),
        floats(5, 3),
        covers=["select"],
    ),
    Row("narrow:write", write_through_pieces, floats(5, 3), floats(5)),
    Row(
        "cat",
        lambda m, x, y: (m.cat([x, y, x]), m.concat((x.T, y.T), -1), m.concatenate([y], axis=1)),
        floats(5, 3),
        floats(2, 3),
        covers=["concat", "concatenate"],
    ),
    Row("cat:promote", lambda m, *x: m.cat(x, 1), ints(3, 2), floats(0), bools(3, 1)),
    Row(
        "stack",
        lambda m, x, y: (
            m.stack([x, y]),
            m.stack([x, y], -1),
            m.hstack([x, y]),
            m.vstack([x, y[0]]),
        ),
        floats(1, 5),
        floats(1, 5),
        covers=["hstack", "vstack"],
    ),
    Row(
        "split",
        lambda m, x: (*m.split(x, 2), x.split([1, 0, 2], 1)[2], *m.chunk(x, 4), *x.chunk(1, 1)),
        floats(5, 3),
        covers=["chunk"],
    ),
    Row(
        "tensor_split",
        lambda m, x: (
            *m.tensor_split(x, 3),
            *x.tensor_split([3, -4, 9]),
            *x.hsplit(2),
            *x.vsplit([2]),
        ),
        floats(5, 2),
        covers=["hsplit", "vsplit"],
    ),
    Row(
        "unbind",
        lambda m, x: (m.unbind(x, 1)[1], *x, reversed(x)),
        floats(3, 4),
        covers=["__iter__", "__reversed__"],
    ),
    Row(
        "repeat",
        lambda m, x: (x.repeat(2, 1, 3), x.repeat(0, 1), m.tile(x, (2,)), x[:1].repeat(4, 1)),
        floats(5, 2),
        covers=["tile"],
    ),
    Row(
        "repeat_interleave",
        lambda m, x, counts: (
            m.repeat_interleave(x, 2),
            x.repeat_interleave(3, dim=0),
            x.repeat_interleave(counts, dim=1, output_size=5),
        ),
        floats(5, 3),
        np.array([2, 0, 3]),
    ),
    Row(
        "repeat_interleave:counted",
        lambda m, x, counts: (
            x.repeat_interleave(counts, dim=1),
            x.repeat_interleave(counts[0], dim=0),
            m.repeat_interleave(counts.int()),
        ),
        floats(5, 3),
        np.array([2, 0, 3]),
    ),
    Row(
        "trace",
        lambda m, x: (
            m.trace(x),
            x.clone().fill_diagonal_(7),
            x.detach()[:, :2].clone().fill_diagonal_(7, wrap=True),
        ),
        floats(5, 3),
        covers=["fill_diagonal_"],
    ),
    Row("new", lambda m, x: (x.new(2, 3).zero_(), x.new([1, 2]), x.new()), ints(5, 3)),
    Row("flip", lambda m, x: (m.flip(x, [0]), x.flip(1, -1), x.flip([])), floats(5, 1, 3)),
    Row("roll", lambda m, x: (m.roll(x, 2, 0), x.roll((-1, 7), (1, 0)), x.roll(4)), floats(5, 3)),
    Row(
        "tril",
        lambda m, x: (m.tril(x), x.tril(-2), m.triu(x), x.triu(1)),
        floats(2, 5, 3),
        covers=["triu"],
    ),
    Row(
        "diagonal",
        lambda m, x: (m.diagonal(x), x.diagonal(1, 2, 0), x.diagonal(-9), m.diag_embed(x, 1, 0, 2)),
        floats(3, 2, 4),
        covers=["diag_embed"],
    ),
    Row("diag", lambda m, x, y: (m.diag(x, -1), m.diag(y), y.diag(-2)), floats(5, 3), floats(3)),
    Row("pad", pad("constant", (1, 2), (0, 0, -1, 3), (-1, -1, 2, -5), ()), floats(5, 3)),
    Row("pad:value", pad("constant", (2, -1, 1, 0), value=-np.inf), floats(5, 3)),
    Row("pad:reflect", pad("reflect", (2, 1, 0, 4), (-1, 2, 3, -2)), floats(2, 5, 3)),
    Row("pad:replicate", pad("replicate", (4, 1), (-1, 2, 3, -2)), floats(2, 5, 3)),
    Row("pad:circular", pad("circular", (3, 1), (-1, 2, 2, -2)), floats(2, 5, 3)),
    Row(
        "flip:dtypes",
        other_dtypes,
        bools(3, 2),
        ints(3, 2, dtype=np.int8),
        floats(3, 2, dtype=ml_dtypes.bfloat16),
    ),
    Row(
        "atleast_1d",
        lambda m, x: (
            m.atleast_1d(x[0, 0]),
            *m.atleast_2d(x[0], x),
            *m.atleast_3d([x[0, 0], x[0], x]),
        ),
        floats(5, 3),
        covers=["atleast_2d", "atleast_3d"],
    ),
    Row("block_diag", lambda m, a, b: m.block_diag(a, b, b[0]), floats(5, 3), floats(2)),
    Row("split_with_sizes", lambda m, x: x.split_with_sizes((2, 3)), floats(5, 3)),
]
