import ml_dtypes
import numpy as np

from tests.ops.row import Row, floats, ints

INF = float("inf")
# A row that is masked in part, one that is masked by a huge number, and one of huge values.
EXTREME = np.float32([[1, -INF, 2], [-1e9, -1e9, -1e9], [1e4, 1e4 + 1, -1e4]])


def softmaxes(m, x):
    return m.softmax(x, 0), x.softmax(-1), m.log_softmax(x, 0), x.log_softmax(-1)


ROWS = [
    Row("softmax", softmaxes, floats(5, 3), autocast="float32", covers=["log_softmax"]),
    Row(
        "softmax:middle",
        lambda m, x: (x.softmax(1), x.transpose(0, 2).log_softmax(1)),
        floats(2, 5, 1),
        autocast="float32",
    ),
    Row("softmax:half", softmaxes, floats(5, 3, dtype=np.float16), autocast="float32", twice=False),
    Row("softmax:scalar", softmaxes, floats(), autocast="float32"),
    Row("softmax:empty", softmaxes, floats(0, 3), autocast="float32"),
    Row("softmax:extreme", lambda m, x: x.softmax(1), EXTREME),
    Row(
        "softmax:dtype",
        lambda m, x, y: (x.softmax(1, dtype=m.float64), m.log_softmax(y, 0, dtype=m.float32)),
        floats(2, 3),
        ints(3),
    ),
    Row(
        "layer_norm",
        lambda m, x, w, b: m.layer_norm(x, (5,), w, b),
        *(floats(3, 2, 5), floats(5), floats(5)),
        autocast="float32",
    ),
    Row(
        "layer_norm:options",
        lambda m, x, w: (
            m.layer_norm(x, (2, 3), w, eps=0.5),
            m.layer_norm(x.transpose(0, 2), (5,)),
            m.layer_norm(x, (5, 2, 3)),
        ),
        *(floats(5, 2, 3), floats(2, 3)),
        autocast="float32",
    ),
    # PyTorch's second derivative fails for a bias without a weight.
    Row(
        "layer_norm:bias",
        lambda m, x, b: m.layer_norm(x, [3], bias=b),
        *(floats(2, 3), floats(3)),
        autocast="float32",
        twice=False,
    ),
    Row("layer_norm:empty", lambda m, x: m.layer_norm(x, [3]), floats(0, 3), autocast="float32"),
    Row(
        "layer_norm:mixed",
        lambda m, x, w, b: m.layer_norm(x, (5,), w, b),
        *(floats(3, 5, dtype=ml_dtypes.bfloat16), floats(5), floats(5)),
        autocast="float32",
        twice=False,
        tolerance=1e-2,
    ),
    Row(
        "rms_norm",
        lambda m, x, w: (m.rms_norm(x, (5,), w), m.rms_norm(x, (2, 5), eps=0.5)),
        *(floats(3, 2, 5), floats(5)),
        autocast="float32",
    ),
    Row(
        "rms_norm:default_eps",
        lambda m, x: m.rms_norm(x, (3,)),
        np.float16([[1, 2, -3], [0, 1, 0]]) / np.float16(1024),
        autocast="float32",
        twice=False,
    ),
]
