"""Measuring the hardware, and writing it into a table of devices."""

import tomllib

import pytest

import distrt as flow
from distrt._backends import cpu_backend
from distrt._backends.plans import forget_plans
from distrt._planning import costs, device_file, measure
from distrt._planning.device_file import Measurement
from distrt._planning.devices import Hardware, PlanError, find_hardware
from distrt_launch import _measure, cli

TINY = measure.Effort(side=16, nbytes=1 << 14, seconds=0)
MEASURED = Measurement(
    "cpu",
    ["A note."],
    {"float32_tflops": (2.5, "products"), "between_nodes_gb_per_s": (None, "it takes two nodes")},
)
BEFORE = "# Ours\n[h100]  # rented\nmemory_gib = 94\n"
AFTER = "# The old rack\n[a100]\nefficiency = 0.5  # a = b\n"


def saved(tmp_path, measured):
    device_file.save(tmp_path / "devices.toml", measured)
    return find_hardware(None, tmp_path / "devices.toml")


def test_a_new_file_says_what_was_not_measured(tmp_path):
    path = tmp_path / "devices.toml"
    assert device_file.save(path, MEASURED) == path.read_text()
    assert "NOT MEASURED, assumed: it takes two nodes" in path.read_text()
    assert find_hardware("cpu", path).float32_tflops == 2.5


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("heading", ["[cpu]", ' [ "CPU" ]  # mine'])
def test_measuring_again_keeps_all_else(tmp_path, heading, newline):
    own = f"{heading}\nfloat32_tflops = 1\n\n# x = y\nbetween_nodes_gb_per_s = 7\nmemory_gib = 3\n"
    path = tmp_path / "devices.toml"
    path.write_bytes((BEFORE + own + AFTER).replace("\n", newline).encode())
    entry = device_file.save(path, MEASURED)
    assert path.read_text() == f"{BEFORE}{AFTER}\n{entry}"
    expected = {"float32_tflops": 2.5, "between_nodes_gb_per_s": 7, "memory_gib": 3}
    assert tomllib.loads(entry) == {"cpu": expected} and "(was 1)" in entry
    again = device_file.save(path, MEASURED)
    assert path.read_text() == f"{BEFORE}{AFTER}\n{again}"


def test_an_entry_that_cannot_be_cut_out_is_left_alone(tmp_path):
    path = tmp_path / "devices.toml"
    path.write_text(content := "cpu = { memory_gib = 3 }\n")
    with pytest.raises(PlanError, match=r"under a line \[cpu\]"):
        device_file.save(path, MEASURED)
    assert path.read_text() == content


@pytest.mark.parametrize("name", ["few rows", "attention", "grouped_mm"])
def test_a_probe_counts_its_work_as_the_cost_model_does(monkeypatch, name):
    def counting(backend, op, ctx):
        def kernel(*shards):
            if flops := costs.flops(op, ctx):
                counted.append((flops, sum(costs._bytes_touched(op, ctx))))
            return op.kernel(ctx, *shards)

        return kernel

    probe, counted = measure._kernel_probes("cpu", TINY._replace(side=64))[name], []
    forget_plans()
    monkeypatch.setattr(type(cpu_backend), "tuned_kernel", counting)
    probe.run()
    forget_plans()
    flops, nbytes = map(sum, zip(*counted, strict=True))
    assert flops == probe.flops and nbytes == pytest.approx(probe.nbytes, rel=0.02)


def test_the_values_are_those_that_explain_the_times(tmp_path, monkeypatch):
    """The probes' times are those of an imagined device, by the formulas of the manual."""
    speeds = {"float32": 0.2, "few rows": 0.2, "float64": 0.1, "half": 0.3, "attention": 0.1}
    true = Hardware(
        name="true",
        memory_gib=1,
        float32_tflops=0.2,
        memory_gb_per_s=1000,
        inside_node_gb_per_s=4,
        between_nodes_gb_per_s=0.5,
        inside_node_latency_us=2,
        between_nodes_latency_us=3,
        efficiency=1,
    )

    def seconds(name, probe):
        if "node" in name:
            ranks = (0, 1, 2) if "inside" in name else (0, 3)
            return costs.collective_load(true, "all_reduce", ranks, 0, 3, probe.nbytes).seconds
        if name in ("memory", "dispatch"):
            return {"memory": probe.nbytes / 1000e9, "dispatch": 3 * 20e-6}[name]
        return probe.flops / speeds.get(name, 0.05) / 1e12 + probe.nbytes / 500e9

    monkeypatch.setattr(measure, "_all_reduce", lambda _, __, n: measure._Probe(None, nbytes=n))
    monkeypatch.setattr(
        measure, "_median_seconds", lambda probes, _: {n: seconds(n, p) for n, p in probes.items()}
    )
    found = saved(
        tmp_path, measure.measure("cpu", TINY._replace(nbytes=3 << 18), [0] * 3 + [1] * 3)
    )
    expected = {
        key: value for key, value in vars(true).items() if "node_" in key or "nodes_" in key
    }
    expected |= {"float32_tflops": 0.2, "float64_tflops": 0.1, "half_tflops": 0.3}
    expected |= {"attention_efficiency": 0.5, "grouped_mm_efficiency": 0.25, "dispatch_us": 20}
    expected |= {"memory_gb_per_s": 1000, "packing_gb_per_s": 500, "gpus_per_node": 3}
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected, rel=0.02)


@pytest.mark.mpi
@pytest.mark.parametrize("per_node", [1, 2])
def test_only_the_links_that_the_ranks_have_are_measured(tmp_path, per_node):
    ranks = flow.env.get_world_size()
    measured = measure.measure("cpu", TINY, [rank // per_node for rank in range(ranks)])
    assert measure._of_all_ranks(measured) == [measured] * ranks
    has = {key: value is not None for key, (value, _) in measured.values.items()}
    assert (
        has["inside_node_gb_per_s"] == has["inside_node_latency_us"] == (min(ranks, per_node) > 1)
    )
    assert has["between_nodes_gb_per_s"] == has["between_nodes_latency_us"] == (ranks > per_node)
    assert not saved(tmp_path, measured).gpu


def test_a_control_group_limits_the_memory(tmp_path, monkeypatch):
    for name, limit in (("job", 1 << 20), ("job/step", "max")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(measure, "cgroup_folders", lambda _: [tmp_path, *tmp_path.glob("**/")])
    assert measure.memory_bytes("cpu") == 1 << 20


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    """Runs `distrt doctor` in tmp_path with tiny probes, after `setup` has run on each rank."""

    def run(*words, setup=""):
        (tmp_path / "tiny.py").write_text(
            f"import sys\nfrom distrt._planning import measure\n{setup}\n"
            f"measure.EFFORTS['cpu'] = measure.{TINY!r}\nmeasure.main(sys.argv[1:])\n"
        )
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(_measure, "PROGRAM", ["tiny.py"])
        try:
            status = cli.main(["doctor", *words])
        except SystemExit as error:
            status = error.code
        return status, "".join(capfd.readouterr())

    return run


def test_a_plan_uses_what_the_doctor_has_measured(doctor, plan, tmp_path):
    status, output = doctor("--devices", "mine.toml", "--hosts", "localhost:2", "--cpu")
    assert status == 0 and (tmp_path / "mine.toml").read_text() in output
    hardware = find_hardware("cpu", tmp_path / "mine.toml")
    result = plan("-n", 4, "--devices", "mine.toml", "job.py", source="import distrt")
    assert (result["device"], result["nodes"]) == ("cpu", 2)
    assert result["device_memory_bytes"] == hardware.memory_bytes


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-n", "2"], 2, "Add --devices"),
        (["--devices", "."], 2, "not a regular file"),
        (["--devices", "missing/mine.toml"], 2, "not a folder"),
        (["--devices", "tiny.py"], 2, "not valid TOML"),
        (["--devices", "mine.toml", "-n", "1"], 1, "mine.toml was not written"),
    ],
)
def test_the_doctor_writes_nothing_after_a_failure(doctor, tmp_path, words, status, message):
    (tmp_path / "mine.toml").write_text(BEFORE)
    found, output = doctor(*words, setup="sys.exit(3)")
    assert found == status and message in output
    assert (tmp_path / "mine.toml").read_text() == BEFORE
