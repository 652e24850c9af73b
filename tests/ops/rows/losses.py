import contextlib
import functools

import ml_dtypes
import numpy as np

from tests.ops.row import Row, floats, ints, positive

INF = float("inf")
LABELS = np.array([2, 0, -100, 1, 2])
SIGNS = np.float32([[1, -1, 1]])


def probabilities(*shape):
    return floats(*shape, low=0.0625, high=0.9375)


def loss(title, *inputs, keywords=(), reductions=("mean", "sum", "none"), row=None, **options):
    """A row of the loss in each reduction. The last inputs are passed by the names `keywords`."""
    name = title.partition(":")[0]
    refuses_autocast = name == "binary_cross_entropy"

    def function(m, *tensors):
        count = len(tensors) - len(keywords)
        named = dict(zip(keywords, tensors[count:], strict=True))
        call = functools.partial(getattr(m.nn.functional, name), **named, **options)
        with m.autocast("cpu", enabled=False) if refuses_autocast else contextlib.nullcontext():
            return [call(*tensors[:count], reduction=each) for each in reductions]

    autocast = None if refuses_autocast else "float32"
    return Row(title, function, *inputs, autocast=autocast, **(row or {}))


def sequence_loss(m, logits, labels):
    return m.nn.functional.cross_entropy(logits.transpose(1, 2), labels)


def linear_loss(title, *inputs, keywords=(), row=None, chunk=2, **options):
    """PyTorch computes all the logits, and distrt takes `chunk` samples at a time."""

    def function(m, *tensors):
        named = dict(zip(keywords, tensors[3:], strict=True)) | options
        if m.__name__ == "distrt":
            named["options"] = m.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
        call = functools.partial(m.nn.functional.linear_cross_entropy, *tensors[:3], **named)
        return [call(reduction=each) for each in ("mean", "sum", "none")]

    return Row(f"linear_cross_entropy:{title}", function, *inputs, autocast=False, **(row or {}))


FIXED_WEIGHT = {"constant": [2]}
ONCE = {"twice": False}
HALF = {"twice": False, "tolerance": 1e-2}

ROWS = [
    loss("cross_entropy", floats(5, 3), LABELS),
    loss("cross_entropy:weight", floats(5, 3), LABELS, positive(3), row=FIXED_WEIGHT),
    loss(
        "cross_entropy:smoothing",
        *(floats(2, 5, 3), ints(2, 3, low=0, high=5), positive(5)),
        label_smoothing=0.25,
        ignore_index=1,
        row=FIXED_WEIGHT,
    ),
    Row(
        "cross_entropy:sequences",
        sequence_loss,
        *(floats(3, 2, 5), ints(3, 2, low=0, high=5)),
        autocast="float32",
    ),
    loss("cross_entropy:unbatched", floats(5), np.array(3)),
    loss("cross_entropy:bytes", floats(2, 3), np.uint8([2, 0])),
    loss("cross_entropy:half", floats(5, 3, dtype=ml_dtypes.bfloat16), LABELS, row=HALF),
    loss("cross_entropy:all_ignored", floats(2, 3), np.array([-100, -100]), row=ONCE),
    loss("cross_entropy:empty", floats(0, 3), ints(0), row=ONCE),
    loss(
        "cross_entropy:extreme",
        np.float32([[1, -INF, 2], [-INF, 0, 1], [-6e4, -6e4, -6e4]]),
        np.array([0, 0, 1]),
        row=ONCE,
    ),
    loss("cross_entropy:probabilities", floats(5, 3), probabilities(5, 3)),
    loss(
        "cross_entropy:weighted_probabilities",
        *(floats(2, 5, 3), probabilities(2, 5, 3), positive(5)),
        label_smoothing=0.25,
    ),
    loss(
        "cross_entropy:unbatched_probabilities",
        floats(3),
        probabilities(3),
        positive(3, dtype=np.float64),
    ),
    linear_loss("plain", floats(5, 4), floats(3, 4), LABELS),
    linear_loss(
        "everything",
        *(floats(5, 2), floats(3, 2), np.abs(LABELS) % 3, floats(3), positive(3)),
        keywords=["linear_bias", "weight"],
        ignore_index=1,
        label_smoothing=0.25,
        row={"constant": [4]},
    ),
    linear_loss("frozen", floats(5, 4), floats(3, 4), LABELS, chunk=None, row={"constant": [1]}),
    linear_loss("empty", floats(0, 4), floats(3, 4), ints(0), row=ONCE),
    linear_loss("unbatched", floats(4), floats(3, 4), np.array(2)),
    linear_loss("probabilities", floats(5, 2), floats(3, 2), probabilities(5, 3)),
    linear_loss(
        "positions",
        *(floats(5, 2), floats(3, 2, 2), ints(5, 2, low=0, high=3), floats(3, 2)),
        keywords=["linear_bias"],
    ),
    loss("nll_loss", floats(5, 3), LABELS),
    loss(
        "nll_loss:image",
        *(floats(2, 3, 1, 5), ints(2, 1, 5, low=0, high=3), positive(3)),
        ignore_index=0,
        row=FIXED_WEIGHT,
    ),
    loss("nll_loss:unbatched", floats(3), np.array(1), positive(3), row=FIXED_WEIGHT),
    loss("mse_loss", floats(5, 3), floats(5, 3)),
    loss("mse_loss:weight", floats(5), floats(5), positive(5), keywords=["weight"]),
    loss("mse_loss:half", floats(5, dtype=np.float16), floats(5, dtype=np.float16), row=HALF),
    loss("l1_loss", floats(5, 3), floats(5, 3)),
    loss("l1_loss:weight", floats(5), ints(5), positive(5), keywords=["weight"]),
    loss("smooth_l1_loss", floats(5, 3), floats(5, 3), beta=0.7),
    loss("smooth_l1_loss:sharp", floats(5), floats(5), beta=0.0),
    loss("huber_loss", floats(5, 3), floats(5, 3), delta=1.3),
    loss("huber_loss:weight", floats(5), floats(5), positive(5), keywords=["weight"]),
    loss(
        "binary_cross_entropy",
        *(probabilities(5, 3), probabilities(5, 3), positive(3)),
        row=FIXED_WEIGHT,
    ),
    loss(
        "binary_cross_entropy:certain",
        *(np.float32([0, 1, 0, 1]), np.float32([0, 0, 1, 1])),
        row={"constant": [1], "twice": False},
    ),
    loss(
        "binary_cross_entropy_with_logits",
        *(np.float32([0, -200, 200, 0.5, -1]), probabilities(5)),
    ),
    loss(
        "binary_cross_entropy_with_logits:weights",
        *(floats(5, 3), probabilities(5, 3), positive(5, 1), positive(3)),
        keywords=["weight", "pos_weight"],
        row={"constant": [2, 3]},
    ),
    loss("kl_div", floats(5, 3), probabilities(5, 3), reductions=["batchmean", "sum", "none"]),
    loss(
        "kl_div:log_target", floats(5, 3), floats(5, 3), reductions=["batchmean"], log_target=True
    ),
    loss(
        "kl_div:zeros", floats(3), np.float32([0, 1, 0]), reductions=["none"], row={"constant": [1]}
    ),
    loss("margin_ranking_loss", floats(5, 3), floats(5, 3), SIGNS, margin=0.3),
    Row(
        "triplet_margin_loss",
        lambda m, *x: (
            m.nn.functional.triplet_margin_loss(*x),
            m.nn.TripletMarginLoss(2.0, p=3, swap=True, reduction="none")(*x),
        ),
        *[floats(5, 3)] * 3,
        autocast="float32",
    ),
]
