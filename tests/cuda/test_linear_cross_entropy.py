"""The chunked loss on a GPU: it gives eager's values, and a graph with it is captured."""

import functools

import pytest

import distrt as flow
from tests.cuda.modes import HAS_GPU
from tests.cupy_standin import devices
from tests.graph.heads import AGAIN, EARLY, FORMS, Model, batch, chunks_of_eight, compare

# A graph warns if it cannot be captured.
pytestmark = [
    pytest.mark.filterwarnings("error:nn.Graph"),
    pytest.mark.usefixtures("cuda", "small_chunks"),
]
on_gpu = functools.partial(flow.tensor, device="cuda")


@pytest.fixture
def small_chunks():
    with chunks_of_eight():
        yield


@pytest.mark.parametrize(
    ("form", "dtype", "expected"),
    [
        ("shifted", flow.bfloat16, EARLY),
        ("shifted", flow.float16, AGAIN),
        ("classes last", None, EARLY),
        ("smoothing", None, EARLY),
    ],
    ids=str,
)
def test_a_graph_gives_what_eager_gives(form, dtype, expected):
    assert compare(Model(FORMS[form][0]).cuda(), on_gpu, dtype, "cuda") == expected


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts the host's waits")
def test_the_function_never_waits():
    model, inputs = Model(FORMS["function"][0]).cuda(), [on_gpu(each) for each in batch(0)]
    model(*inputs).backward()
    waits = devices.host_waits
    model(*inputs).backward()
    assert devices.host_waits == waits
