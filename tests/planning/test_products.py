"""A plan fuses and batches a graph's products as the real back ends do."""

import pytest

SOURCE = """
    import distrt as flow

    class Step(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            layers = (flow.nn.Linear(256, 256, bias=False) for _ in range(2))
            self.layers = flow.nn.ModuleList(layers).to(DEVICE)
            self.add_optimizer(flow.optim.SGD(self.layers.parameters(), lr=0.1))

        def build(self, x):
            with flow.autocast(DEVICE, flow.bfloat16):
                gate, up = (layer(x) for layer in self.layers)
            (gate.sigmoid() * up).float().sum().backward()

    step = Step()
    step(flow.ones(256, 256, device=DEVICE))
    open("listing", "w").write(repr(step))
    step(flow.ones(256, 256, device=DEVICE))
"""


@pytest.mark.parametrize(
    ("device", "names"),
    [("cpu", ["fused[einsum cast]"]), ("cuda", ["batched[linear]", "batched[einsum cast]"])],
)
def test_a_gated_layer_under_autocast(plan, tmp_path, device, names):
    plan("-n", 1, "job.py", source=SOURCE.replace("DEVICE", repr(device)))
    listing = (tmp_path / "listing").read_text()
    assert all(name in listing for name in ["prepare weights", *names])
