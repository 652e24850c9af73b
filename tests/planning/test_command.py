"""`distrt plan` on small scripts, whose figures can be worked out by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import ROOT

MIB = 2**20
#: A weight of 4 MiB, and a batch of 256 rows for each rank.
SETUP = """
import os, sys
import distrt as flow
from distrt import nn

device = "cuda" if flow.cuda.is_available() else "cpu"
size = flow.env.get_world_size()
ranks = flow.placement.all(device)
model = flow.distribute(nn.Linear(1024, 1024, bias=False), ranks)
optimizer = flow.optim.AdamW(model.parameters())

def backward():
    x = flow.randn(256 * size, 1024, placement=ranks, sbp=flow.sbp.split(0))
    loss = model(x).square().mean()
    loss.backward()
    return loss

def step():
    optimizer.zero_grad()
    loss = backward()
    optimizer.step()
    return loss
"""
ENDLESS = SETUP + "while True: step()\n"


def line_of(source, text):
    return next(n for n, line in enumerate(source.lstrip().splitlines(), 1) if text in line)


def weight_sums(plan):
    return [row for row in plan["groups"][0]["transfers"] if row["bytes"] >= 4 * MIB]


def test_a_data_parallel_step(plan):
    source = SETUP + "while True: print(step().item())\n"
    result = plan("-n", 16, "--gpus-per-node", 4, "job.py", source=source)
    head = {key: result[key] for key in ("version", "ranks", "nodes", "device", "steps", "fits")}
    assert head == {"version": 1, "ranks": 16, "nodes": 4, "device": "h100", "steps": 3, "fits": 1}
    (group,) = result["groups"]
    assert group["ranks"] == list(range(16))
    assert group["memory"]["parameters"] == group["gradient_bytes"] == 4 * MIB
    assert group["memory"]["optimizer_state"] == 8 * MIB + 4
    assert sum(group["memory"].values()) == group["peak_bytes"] == result["peak_bytes"]
    (row,) = weight_sums(result)
    assert (row["kind"], row["count"], row["bytes"]) == ("all_reduce", 1, 4 * MIB)
    # Twice 3/4 of the weight within a node, and twice 3/4 of a quarter of it between nodes.
    assert (row["inside_node_bytes"], row["between_nodes_bytes"]) == (6 * MIB, 1.5 * MIB)
    assert [note["line"] for note in result["placeholders"]] == [line_of(source, ".item()")]
    assert result["warnings"] == []


def test_the_documented_keys_are_those_of_the_json(plan):
    result = plan("-n", 2, "job.py", source=SETUP + "while True: step().item()\n")
    group = result["groups"][0]
    parts = [group["memory"], group["estimated_seconds"], group["transfers"][0]]
    keys = {key for part in (result, group, *parts, result["placeholders"][0]) for key in part}
    page = (ROOT / "docs" / "planning.md").read_text()
    assert [key for key in sorted(keys) if f"`{key}`" not in page] == []


def test_the_installed_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'beside'")
    (tmp_path / "job.py").write_text(
        SETUP + "import beside\nprint(__name__, beside.NAME, sys.argv[1:], os.environ['RANK'])\n"
        "os.system('echo from a child')\nwhile True: step(); assert 'mpi4py' not in sys.modules"
    )
    words = ["plan", "-n", "512", "--json", tmp_path / "job.py", "--json", "-n", "3"]
    program = Path(sys.executable).with_name("distrt")
    done = subprocess.run([program, *words], capture_output=True, text=True, timeout=60)
    assert done.stderr == "__main__ beside ['--json', '-n', '3'] 0\nfrom a child\n"
    assert json.loads(done.stdout)["nodes"] == 64


@pytest.mark.parametrize(
    ("loop", "steps", "sums"),
    [
        ("while True:\n  try: step()\n  except Exception: pass", 3, 1),
        ("while True:\n  try: step()\n  except BaseException: pass", 3, 1),
        ("try:\n  while True: step()\nfinally: raise ValueError", 3, 1),
        ("step(); step(); sys.exit()", 2, 1),
        ("step()", 1, 1),
        ("backward()", 0, 1),
        ("while True: backward(); backward(); step()", 3, 3),
        (
            "del optimizer\nwhile 1: backward(); flow.optim.SGD(model.parameters(), 0.1).step()",
            3,
            1,
        ),
        ("idle = flow.optim.SGD(model.parameters(), 0.1)\nwhile True: step()", 16, 1),
        (
            "rare = flow.optim.SGD(model.parameters(), 0.1)\n"
            "while True: [step() for _ in range(4)]; rare.step()",
            3,
            4,
        ),
    ],
)
def test_finding_a_step(plan, loop, steps, sums):
    result = plan("-n", 2, "job.py", source=SETUP + loop)
    assert result["steps"] == steps
    summed = [row for row in weight_sums(result) if row["kind"] == "all_reduce"]
    assert sum(row["count"] for row in summed) == sums
    assert result["groups"][0]["memory"]["parameters"] == 4 * MIB
    assert any("The script ended" in warning for warning in result["warnings"]) == (steps < 2)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(): 1 / 0\nf()", ["failed", 'job.py", line 1, in f', "ZeroDivisionError"]),
        ("1 +", ["failed", "SyntaxError"]),
        ("raise SystemExit(3)", ["exited with status 3"]),
        ("raise SystemExit('no data')", ["exited: no data"]),
        ("import os; os._exit(0)", ["os._exit"]),
        (
            "import distrt as flow\nassert flow.env.get_rank() == 0\n"
            "x = flow.ones(1, placement=flow.placement('cpu', [1]), sbp=flow.sbp.broadcast)",
            ["as rank 1", "AssertionError"],
        ),
    ],
)
def test_a_script_that_fails(command, source, words):
    job = command("-n", 2, "--json", "job.py", source=source)
    assert (job.returncode, job.stdout) == (1, "")
    assert [word for word in words if word not in job.stderr] == []
    assert "_planning" not in job.stderr


def test_a_script_that_never_gets_there(command):
    job = command("-n", 2, "--timeout", 0.1, "job.py", source="import time; time.sleep(60)")
    assert job.returncode == 1 and "--timeout" in job.stderr


def test_a_stopped_script_cleans_up(plan, tmp_path):
    loop = "try:\n  while True: step()\nfinally: open('left', 'w')"
    plan(
        "-n",
        2,
        "job.py",
        source=SETUP + "import atexit; atexit.register(open, 'ended', 'w')\n" + loop,
    )
    assert (tmp_path / "left").exists() and (tmp_path / "ended").exists()


def test_a_model_that_is_whole_before_it_is_sharded(command, plan, tmp_path):
    source = SETUP + "nn.parallel.enable_zero(model, optimizer, stage=3)\nwhile True: step()"
    source = source.replace("nn.Linear(1024, 1024, bias=False)", "nn.Sequential(*layers)")
    source = source.replace(
        "model =", "layers = [nn.Linear(1024, 1024) for _ in range(16)]\nmodel ="
    )
    source = source.replace("256 * size", "size")
    (tmp_path / "small.toml").write_text("[h100]\nmemory_gib = 0.04")
    result = plan("-n", 64, "--devices=small.toml", "job.py", source=source)
    assert result["peak_bytes"] < 0.04 * 2**30 < 64 * MIB <= result["startup_peak_bytes"]
    assert not result["fits"]
    job = command("-n", 64, "--devices=small.toml", "job.py")
    assert job.returncode == 0
    for words in ("DOES NOT FIT at start-up", "Warning: Start-up peaks", "Estimated step time"):
        assert words in job.stdout


COUNTED = "with open('runs', 'a') as runs: runs.write('x')\n"


def test_uneven_shards_make_groups_and_the_worst_decides(plan, tmp_path):
    source = COUNTED + ENDLESS.replace("256 * size", "4 * 1024 + 1")
    result = plan("-n", 4, "job.py", source=source)
    first, rest = result["groups"]
    assert (first["ranks"], rest["ranks"]) == ([0], [1, 2, 3])
    assert result["peak_bytes"] == first["peak_bytes"] > rest["peak_bytes"]
    assert (tmp_path / "runs").read_text() == "x"
    (even,) = plan("-n", 4, "job.py", source=ENDLESS.replace("256 * size", "4 * 1024"))["groups"]
    assert even["peak_bytes"] <= rest["peak_bytes"] < 1.001 * even["peak_bytes"]


def test_a_row_that_spans_two_nodes_needs_no_second_run(plan):
    source = """
        import distrt as flow

        mesh = flow.placement("cuda", [[0, 1], [2, 3]])
        x = flow.ones(256, placement=mesh, sbp=(flow.sbp.broadcast, flow.sbp.split(0)))
        x.exp().to_global(sbp=(flow.sbp.broadcast,) * 2)
    """
    groups = plan("-n", 4, "--gpus-per-node", 3, "job.py", source=source)["groups"]
    assert {group["run_as"] for group in groups} == {0}
    crossing = {r: g["transfers"][0]["between_nodes_bytes"] for g in groups for r in g["ranks"]}
    assert crossing == {0: 0, 1: 0, 2: 512, 3: 512}


def test_a_script_that_imports_mpi4py_is_warned(plan):
    source = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI\n" + ENDLESS
    (warning,) = plan("-n", 2, "job.py", source=source)["warnings"]
    assert "mpi4py" in warning


def test_a_short_last_batch_is_not_the_steady_step(plan):
    source = SETUP.replace("256 * size", "rows") + "for rows in (512, 512, 8): step()"
    full = plan("-n", 2, "job.py", source=ENDLESS)
    assert (
        plan("-n", 2, "job.py", source=source)["groups"][0]["memory"] == full["groups"][0]["memory"]
    )


def test_tensors_on_the_cpu_count_as_the_devices(plan):
    result = plan("-n", 2, "job.py", source=ENDLESS.replace("all(device)", "all('cpu')"))
    assert result["groups"][0]["memory"]["parameters"] == 4 * MIB
    assert "--device cpu" in result["warnings"][0]


#: One TFLOP/s, and nothing else takes time.
IDEAL = """
[ideal]
memory_gib = 1
float32_tflops = 1
memory_gb_per_s = 1e12
inside_node_gb_per_s = 1e12
between_nodes_gb_per_s = 1e12
efficiency = 1
kernel_latency_us = 0
inside_node_latency_us = 0
"""


def test_a_pipelines_bubble(plan, tmp_path):
    source = """
        import distrt as flow
        from distrt import nn

        places = [flow.placement("cuda", [rank]) for rank in range(3)]
        stages = [flow.distribute(nn.Linear(1000, 1000), place) for place in places]
        pipeline = nn.parallel.Pipeline(stages, nn.MSELoss(), micro_batches=4)
        optimizer = flow.optim.SGD(pipeline.parameters(), 0.1)
        x, y = (flow.ones(2000, 1000, placement=p, sbp=flow.sbp.broadcast) for p in places[::2])
        while True:
            pipeline.step(x.requires_grad_(), y)
            optimizer.step()
    """
    (tmp_path / "ideal.toml").write_text(IDEAL)
    result = plan("-n", 3, "--device=ideal", "--devices=ideal.toml", "job.py", source=source)
    assert [group["ranks"] for group in result["groups"]] == [[0], [1], [2]]
    # A micro-batch takes three products of 1 ms on each stage.
    assert result["estimated_step_seconds"] == pytest.approx((4 + 3 - 1) * 3e-3, rel=1e-3)
    for group in result["groups"]:
        expected = {"compute": 12e-3, "transfers": 0, "waiting": 6e-3}
        assert group["estimated_seconds"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["job.py"], "-n"),
        (["-n", 0, "job.py"], "a whole number from 1"),
        (["-n", 2], "name a script"),
        (["-n", 2, "absent.py"], "cannot find the script absent.py"),
        (["-n", 2, "--device=tpu", "job.py"], "Choose from h100, h200"),
    ],
)
def test_bad_command_lines(command, words, message):
    job = command(*words, source="")
    assert job.returncode == 2 and message in job.stderr


@pytest.mark.parametrize("mode", ["both", "sequence"])
def test_the_demo(plan, mode):
    result = plan("-n", 4, ROOT / "scripts" / "examples" / "demo.py", f"--parallel={mode}")
    assert result["steps"] == 3 and result["fits"] and result["groups"][0]["transfers"]


def test_an_op_of_ones_own_is_not_planned_as_its_namesake(plan):
    source = """
    import distrt as flow
    from distrt._core.dispatch.dispatcher import apply
    from distrt._core.dispatch.op import Result
    from tests.backends.test_registry import Gelu

    ScaleGrad = type("ScaleGrad", (Gelu,), {})
    Lt = type("Lt", (Gelu,), {"infer": lambda self, x: Result(x.shape, flow.bool)})
    assert apply(Gelu, flow.full((2,), 2.0)).tolist() == [8, 8]
    x = flow.empty(2**20, device="cuda")
    results = [apply(op, x) for op in (Gelu, ScaleGrad, Lt)]
    """
    source = f"\n    import sys; sys.path.append({str(ROOT)!r}){source}"
    assert plan("-n", 1, "job.py", source=source)["peak_bytes"] == 13 * MIB
