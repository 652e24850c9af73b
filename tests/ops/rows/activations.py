import ml_dtypes

from tests.ops.row import Row, floats


def functional(name, *calls, inputs=None, **options):
    """A row for calls to `nn.functional`, each a name or a name and its further arguments."""
    calls = [(call,) if isinstance(call, str) else call for call in calls]

    def function(m, x):
        return [getattr(m.nn.functional, op)(x.clone(), *arguments) for op, *arguments in calls]

    inputs = inputs or floats(5, 3, low=-7, high=7)
    return Row(name, function, inputs, covers=[call[0] for call in calls], **options)


ROWS = [
    Row("relu", lambda m, x: (m.relu(x), x.clone().relu_()), floats(5, 3), covers=["relu_"]),
    functional("relu6", "relu", "relu6", ("leaky_relu", 0.2), "hardtanh", ("threshold", 1, -2)),
    functional("hardswish", "hardswish"),
    # PyTorch has no second derivative of it.
    functional("hardsigmoid", "hardsigmoid", twice=False),
    functional("elu", ("elu", 0.5), "selu", ("celu", 2.0)),
    functional("gelu", "gelu", inputs=floats(5, 3, low=-4, high=4)),
    Row("gelu:tanh", lambda m, x: m.nn.functional.gelu(x, approximate="tanh"), floats(5, 3)),
    functional(
        "gelu:half", "gelu", "silu", "relu", inputs=floats(5, dtype=ml_dtypes.bfloat16), twice=False
    ),
    functional("silu", "silu", "mish", "logsigmoid", "softsign"),
    functional("softplus", "softplus", ("softplus", 2.0, 5.0), autocast="float32"),
    functional("hardshrink", ("hardshrink", 2.0), ("softshrink", 2.0), "tanhshrink"),
    functional("glu", "glu", ("glu", 0), inputs=floats(2, 6)),
    functional(
        "elu_",
        "elu_",
        "selu_",
        "celu_",
        "hardtanh_",
        "leaky_relu_",
        ("threshold_", 1, -2),
        inputs=floats(5),
    ),
    Row(
        "prelu",
        lambda m, x, weight: m.nn.functional.prelu(x, weight),
        floats(2, 3, 5),
        floats(3),
        autocast="low",
    ),
    Row(
        "prelu:shared",
        lambda m, x, weight: m.nn.functional.prelu(x, weight),
        floats(5),
        floats(1),
        autocast="low",
    ),
]
