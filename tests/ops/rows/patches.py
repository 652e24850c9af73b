from tests.ops.row import Row, floats


def written_through_windows(m, x, y):
    x = x.clone()
    x.unfold(0, 2, 3).mul_(y)
    return x


def layers(m, x):
    nn = m.nn
    return (
        nn.ConstantPad1d((2, 0), 7.0)(x),
        nn.ConstantPad2d(1, -1.0)(x),
        nn.ReflectionPad1d(1)(x),
        nn.ReflectionPad2d((1, 2, 0, 1))(x),
        nn.ReplicationPad1d((0, 3))(x),
        nn.ReplicationPad2d(2)(x),
        nn.PixelShuffle(2)(nn.PixelUnshuffle(2)(x).flip(0)),
        nn.Unfold(2, 1, 1, 2)(x),
    )


ROWS = [
    Row(
        "unfold",
        lambda m, x: (x.unfold(0, 3, 1), x.unfold(-1, 2, 2), x.T.unfold(1, 2, 3).unfold(0, 3, 1)),
        floats(5, 3),
    ),
    Row("unfold:0-d", lambda m, x: (x.unfold(0, 1, 1), x.unfold(-1, 0, 2)), floats()),
    Row("unfold:write", written_through_windows, floats(5, 3), floats(2)),
    Row(
        "unfold:patches",
        lambda m, x: (
            m.nn.functional.unfold(x, 2),
            m.nn.functional.unfold(x[0], (2, 3), dilation=(2, 1), padding=(0, 1), stride=(1, 2)),
        ),
        floats(3, 2, 5, 4),
    ),
    Row(
        "fold",
        lambda m, x: (
            m.nn.functional.fold(x, (3, 4), 2),
            m.nn.Fold((4, 3), (2, 1), dilation=(2, 1), padding=(0, 1), stride=(1, 2))(x[0]),
        ),
        floats(3, 12, 6),
    ),
    Row(
        "pixel_shuffle",
        lambda m, x: (m.pixel_shuffle(x, 2), m.pixel_unshuffle(x, 2), m.pixel_shuffle(x[0], 1)),
        floats(3, 8, 2, 4),
        covers=["pixel_unshuffle"],
    ),
    Row("pad:layers", layers, floats(3, 2, 4)),
]
