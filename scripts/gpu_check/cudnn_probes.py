"""cuDNN against NumPy, through its front end alone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from distrt._backends.cuda.cudnn import import_frontend
from gpu_check import device
from gpu_check.probes import replays


def _frontend() -> Any:
    if device.USES_STAND_INS:
        sys.exit("This needs a GPU: the stand-in has only the calls that distrt makes.")
    return import_frontend()


def cudnn_device() -> None:
    """Print the device properties that cuDNN needs in order to plan without a GPU."""
    device.cupy()
    described = _frontend().create_device_properties(0).serialize()
    print(described if isinstance(described, str) else bytes(described).decode(errors="replace"))


def _convolution(xp: Any) -> tuple[Any, Callable[..., Any], Any, np.ndarray]:
    """The graph, a function that runs it, its input, and the exact result. Memory is NHWC."""
    cudnn, random = _frontend(), np.random.default_rng(0)
    image, weight = (
        random.integers(-2, 3, s).astype("float16") for s in [(2, 9, 9, 8), (16, 3, 3, 8)]
    )
    padded = np.pad(image.astype("float64"), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nhwcrs,krsc->nhwk", windows, weight.astype("float64"))

    def layout(n: int, h: int, w: int, c: int) -> dict[str, list[int]]:
        return {"dim": [n, c, h, w], "stride": [h * w * c, 1, w * c, c]}

    handle, wide = cudnn.create_handle(), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.HALF,
        intermediate_data_type=wide,
        compute_data_type=wide,
        handle=handle,
    )
    x, w = (graph.tensor(**layout(*each.shape)) for each in (image, weight))
    y = graph.conv_fprop(image=x, weight=w, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    wanted = layout(*expected.shape)
    y.set_output(True).set_dim(wanted["dim"]).set_stride(wanted["stride"])
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()
    image, weight = xp.asarray(image), xp.asarray(weight)

    def run(index: int | None = None) -> Any:
        cudnn.set_stream(handle=handle, stream=xp.cuda.get_current_stream().ptr)
        out = xp.empty(expected.shape, "float16")
        buffers = {x: image.data.ptr, w: weight.data.ptr, y: out.data.ptr}
        if index is None:
            workspace = xp.empty(max(graph.get_workspace_size(), 1), "uint8")
            graph.execute(buffers, workspace.data.ptr, handle=handle)
        else:
            workspace = xp.empty(max(graph.get_workspace_size_plan_at_index(index), 1), "uint8")
            graph.execute_plan_at_index(buffers, workspace.data.ptr, index, handle=handle)
        return out

    return graph, run, image, expected


def cudnn_convolution() -> None:
    graph, run, _, expected = _convolution(device.cupy())
    np.testing.assert_allclose(run().get(), expected, atol=0.1)
    count, built = graph.get_execution_plan_count(), 0
    for index in range(min(count, 3)):
        try:
            graph.build_plan_at_index(index)
        except Exception as error:
            print(f"Plan {index} cannot be built: {error}")
            continue
        np.testing.assert_allclose(run(index).get(), expected, atol=0.1, err_msg=f"plan {index}")
        built += 1
    print(f"The first choice is right, and so are {built} of the {count} plans, run by index.")


def cudnn_in_capture() -> None:
    xp = device.cupy()
    _, run, image, _ = _convolution(xp)
    replays(xp, image, run)
