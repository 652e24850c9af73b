"""A plan counts the chunked loss's work, and has the memory of a real run."""

import runpy
import tracemalloc

import pytest

SCRIPT = """
import sys
import distrt as flow

F, mode = flow.nn.functional, sys.argv[1]
device = "cuda" if flow.cuda.is_available() and __name__ == "__main__" else "cpu"
head = flow.nn.Linear(16, 8192, bias=False, device=device)
optimizer = flow.optim.SGD(head.parameters(), 0.1)


class Train(flow.nn.Graph):
    def __init__(self):
        super().__init__()
        self.head = head
        self.add_optimizer(optimizer)

    def build(self, x, labels):
        F.cross_entropy(self.head(x), labels).backward()


def step(train=Train()):
    x = flow.ones(2048, 16, device=device)
    labels = flow.zeros(2048, dtype=flow.int64, device=device)
    if mode == "graph":
        return train(x, labels)
    optimizer.zero_grad()
    F.linear_cross_entropy(x, head.weight, labels, reduction=mode).sum().backward()
    optimizer.step()


while __name__ == "__main__":
    step()
"""
ALL_LOGITS = 2048 * 8192 * 4


@pytest.mark.parametrize("mode", ["mean", "none", "graph"])
def test_the_peak_is_that_of_a_real_run(plan, tmp_path, monkeypatch, mode):
    (group,) = plan("-n", 1, "--device=cpu", "job.py", mode, source=SCRIPT)["groups"]
    monkeypatch.setattr("sys.argv", ["job.py", mode])
    step = runpy.run_path(str(tmp_path / "job.py"))["step"]
    step()
    tracemalloc.start()
    try:
        step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * ALL_LOGITS
    assert group["peak_bytes"] == pytest.approx(peak, rel=0.15)


def test_the_time_on_a_gpu_counts_each_product(plan):
    def seconds(mode):
        wide = SCRIPT.replace("16", "8192")
        (group,) = plan("-n", 1, "--device=h100", "job.py", mode, source=wide)["groups"]
        return group["estimated_seconds"]["compute"]

    # The input needs no gradient, so these have two products, and three with the logits repeated.
    assert seconds("graph") == pytest.approx(seconds("mean"), rel=0.05)
    assert seconds("none") == pytest.approx(1.5 * seconds("mean"), rel=0.1)
