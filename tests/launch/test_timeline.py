import itertools
import json
import re
import signal

import pytest

from distrt.debug._timeline import _into_tracks, _Span

# Rank 1 and its supervisor seem to be on a host whose clock is far ahead, and runs fast.
ANOTHER_HOST = """\
import os, socket, time
if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    real = time.perf_counter
    time.perf_counter = lambda: real() * 1.2 + 1000
    time.perf_counter_ns = lambda: int(time.perf_counter() * 1e9)
    socket.gethostname = lambda: "elsewhere"
"""


def spans(launcher, rank):
    """By the name of their track, which must be properly nested."""
    events = json.loads((launcher.folder / "t.json").read_text())["traceEvents"]
    events = [event for event in events if event["pid"] == rank]
    tracks = {}
    for named in (event for event in events if event["name"] == "thread_name"):
        found = [e for e in events if e["ph"] == "X" and e["tid"] == named["tid"]]
        open_ends = []
        for span in found:
            open_ends = [each for each in open_ends if each > span["ts"]]
            assert all(end(span) <= each for each in open_ends)
            open_ends.append(end(span))
        tracks[named["args"]["name"]] = found
    return tracks


def end(span):
    return span["ts"] + span["dur"]


def line_of(launcher, words):
    lines = (launcher.folder / "job.py").read_text().splitlines()
    return f"job.py:{next(n for n, line in enumerate(lines, 1) if words in line)}"


def test_a_job_on_two_clocks_makes_one_report_and_one_timeline(launcher):
    (launcher.folder / "sitecustomize.py").write_text(ANOTHER_HOST)
    launcher.script("""
        import distrt as flow
        S, B, everywhere = flow.sbp.split, flow.sbp.broadcast, flow.placement.all("cpu")
        if os.fork() == 0:
            flow.ones(2).cos()
            os._exit(0)
        os.wait()
        layers = [flow.nn.Linear(1200, 1200) for _ in range(3)]
        model = flow.distribute(flow.nn.Sequential(*layers), everywhere)
        x = flow.ones(6, 1200, placement=everywhere, sbp=S(0))
        model(x).sum().backward()

        class Graph(flow.nn.Graph):
            def build(self, x):
                return x.sin()
        graph = Graph()
        for _ in range(3):
            graph(x)

        for ranks in [0, 1], [1, 2]:
            y = flow.ones(256, placement=flow.placement("cpu", ranks), sbp=S(0))
            y.to_global(sbp=B)
        flow.comm.barrier()
        time.sleep(0.3 * (rank == 1))
        x.cumsum(0)
    """)
    environment = {"PYTHONPATH": str(launcher.folder)}
    job = launcher.run("-n", 3, "--trace", "t.json", "job.py", env=environment)
    assert (job.returncode, job.stderr) == (0, "distrt: wrote the timeline to t.json.\n")
    # One transfer in each stage, and one that all three ranks took part in.
    assert re.findall(r"(\S+ KiB) .* (\d+)  job.py:\d+  y.to_global", job.stdout) == [
        ("2.0 KiB", "2")
    ]
    assert re.findall(r" (\d+)  job.py:\d+  x.cumsum", job.stdout) == ["1"]

    last = []
    for rank in range(3):
        tracks = spans(launcher, rank)
        main = tracks["compute and transfers"]
        kernels = [span["name"] for span in main if span["cat"] == "compute"]
        assert (kernels.count("sin"), kernels.count("cos")) == (4, 0)  # recorded, and 3 replays
        assert {span["name"] for span in tracks["background transfers"]} == {"all_reduce"}
        own = [s for s in main if s["args"].get("source", "").endswith(line_of(launcher, "cumsum"))]
        transfer, *waiting = (span for span in own if span["cat"] != "compute")
        assert {span["args"]["op"] for span in own} == {"cumsum"}
        assert [span["cat"] for span in main if span["name"] == "barrier"] == ["waiting"]
        assert rank == 1 or waiting[0]["dur"] > 0
        last.append(transfer)
    # No rank can finish before the last has started. A clock is read to within a round trip.
    assert max(span["ts"] for span in last) < min(map(end, last)) + 20_000


@pytest.mark.parametrize(
    ("ending", "status"), [("os.kill(os.getpid(), 9)", 137), ("ready(); time.sleep(60)", 130)]
)
def test_a_long_job_that_is_ended_keeps_its_status_and_its_counts(launcher, ending, status):
    launcher.script(f"""
        import distrt as flow
        x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        for _ in range(300):
            x.to_global(sbp=flow.sbp.broadcast)
        if rank == 1:
            {ending}
        x.numpy()
    """)
    process = launcher.start(
        "-n", 2, "--trace", "t.json", "job.py", env={"DISTRT_TRACE_LIMIT": "40"}
    )
    if status == 130:
        launcher.wait_until_ready(process, ranks=1)
        process.send_signal(signal.SIGINT)
    job = launcher.finish(process)
    assert job.returncode == status
    assert " 300  job.py" in job.stdout
    assert "the timeline of ranks 0, 1 is cut" in job.stderr
    assert [len(spans(launcher, rank)["compute and transfers"]) for rank in (0, 1)] == [20, 20]
    assert not list(launcher.folder.glob(".*"))


def test_a_job_that_records_nothing_leaves_the_file_alone(launcher):
    launcher.script("sys.exit(3)")
    (launcher.folder / "t.json").write_text("old")
    job = launcher.run("-n", 1, "--trace", "t.json", "job.py")
    assert job.returncode == 3
    assert "not written to t.json: no rank left a record" in job.stderr
    assert (launcher.folder / "t.json").read_text() == "old"


@pytest.mark.parametrize(
    ("file", "complaint"),
    [("absent/t.json", "No such file"), (".", "not a regular file"), ("job.py", "like a script")],
)
def test_the_file_is_checked_before_the_job_starts(launcher, file, complaint):
    launcher.script("ready()")
    job = launcher.run("-n", 1, "--trace", file, "job.py")
    assert job.returncode == 2
    assert complaint in job.stderr
    assert [path.name for path in launcher.folder.iterdir()] == ["job.py"]


def test_spans_that_cross_go_to_different_tracks():
    given = [_Span(0, 9, 0), _Span(0, 4, 1), _Span(3, 6, 2), _Span(9, 12, 3)]
    for order in itertools.permutations(given):
        for may_nest, expected in (True, [[0, 1, 3], [2]]), (False, [[0, 3], [1], [2]]):
            tracks = _into_tracks(list(order), may_nest=may_nest)
            assert [[span.label for span in track] for track in tracks] == expected
