"""Jobs across two network namespaces that stand for hosts. Run as root with TEST_TWO_HOSTS=1."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.jobs import _marked_processes

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_TWO_HOSTS"), reason="needs root and iproute2: set TEST_TWO_HOSTS=1"
)

ADDRESSES = ("192.0.2.1", "192.0.2.2")
PREFIX = f"distrt-{os.getpid()}"
NAMESPACES = [f"{PREFIX}-{address}" for address in ADDRESSES]
# Stands in for ssh. As after a login, the command has a fresh environment and folder. It also gets
# the host's own name, and its own /dev/shm.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift; cd /
exec env -i PATH="$PATH" HOME="$HOME" PYTHONPATH="$PYTHONPATH" TEST_JOB_MARK="$TEST_JOB_MARK" \\
    ip netns exec {prefix}-$host unshare --uts --mount --ipc \\
    sh -c "hostname $host; mount -t tmpfs none /dev/shm; $*"
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def start(launcher):
    """Starts `distrt run` on the first host, with two ranks on each."""
    first, second = NAMESPACES
    shell = launcher.folder / "ssh"
    shell.write_text(REMOTE_SHELL.format(prefix=PREFIX))
    shell.chmod(0o755)
    (launcher.folder / "hosts").write_text(f"{ADDRESSES[0]}:2\n{ADDRESSES[1]} slots=2\n")
    env = {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": str(shell),
        "OMPI_MCA_plm_rsh_agent": str(shell),
        "PRTE_MCA_plm_ssh_agent": str(shell),
        "GREETING": "hello there",
        "CUDA_VISIBLE_DEVICES": "5",
    }
    as_first_host = ["ip", "netns", "exec", first, "unshare", "--uts", "sh", "-c"]
    as_first_host += ['hostname $0; exec "$@"', ADDRESSES[0]]
    program = [*as_first_host, sys.executable, "-m", "distrt_launch", "run", "--hostfile", "hosts"]
    try:
        for name in (first, second):
            ip("netns", "add", name)
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for name, address in zip((first, second), ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
        yield lambda *words: launcher.start(*words, program=program, env=env)
    finally:
        for name in (first, second):
            subprocess.run(["ip", "netns", "delete", name])


def test_ranks_on_two_hosts_compute_together(launcher, start):
    launcher.script("""
        import socket
        import distrt as flow
        total = flow.ones(1 << 20) * (rank + 1)
        flow.comm.all_reduce(total)
        where = [socket.gethostname(), os.environ["LOCAL_RANK"], flow.env.get_node_size()]
        print(*where, set(total.tolist()), os.environ["GREETING"], sys.argv[1:])
    """)
    done = launcher.finish(start("--tag-output", "job.py", "a 'b'"))
    assert sorted(done.stdout.splitlines()) == [
        f"[{rank}] {ADDRESSES[rank // 2]} {rank % 2} 2 {{10.0}} hello there [\"a 'b'\"]"
        for rank in range(4)
    ], done.stderr
    assert done.returncode == 0


def test_what_describes_the_first_host_stays_there(launcher, start):
    launcher.script("print(rank, os.environ.get('CUDA_VISIBLE_DEVICES'))")
    done = launcher.finish(start("job.py"))
    assert sorted(done.stdout.splitlines()) == ["0 5", "1 5", "2 None", "3 None"], done.stderr


def test_the_grace_period_holds_when_every_process_of_both_hosts_is_signalled(launcher, start):
    launcher.script("""
        import distrt as flow
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        ready()
        while not asked:
            time.sleep(0.1)
        time.sleep(4)
        flow.comm.barrier()
        print("saved")
    """)
    process = start("--grace", 100, "job.py")
    launcher.wait_until_ready(process, 4)
    for pid in _marked_processes(launcher._mark):
        if psutil.Process(pid).name() != "sh":  # part of the stand-in for ssh
            os.kill(pid, signal.SIGTERM)
    done = launcher.finish(process)
    assert (done.returncode, done.stdout) == (143, "saved\n" * 4), done.stderr


def test_a_traceback_comes_back_from_the_other_host(launcher, start):
    launcher.script("""
        import distrt as flow
        if rank == 3:
            raise ValueError("far away")
        flow.comm.barrier()
    """)
    done = launcher.finish(start("job.py"))
    assert done.returncode == 1
    assert f"rank 3 on {ADDRESSES[1]}" in done.stderr
    assert done.stderr.endswith("ValueError: far away\n")


def test_killing_the_launcher_ends_the_ranks_of_both_hosts(launcher, start):
    launcher.script("import distrt; ready(); time.sleep(600)")
    process = start("job.py")
    launcher.wait_until_ready(process, 4)
    process.kill()
    launcher.finish(process, patience=20)


def test_a_trace_has_the_ranks_of_both_hosts(launcher, start):
    launcher.script("""
        import distrt as flow
        flow.comm.all_reduce(flow.ones(4))
    """)
    job = launcher.finish(start("--trace", "t.json", "job.py"))
    assert job.returncode == 0, job.stderr
    events = json.loads((launcher.folder / "t.json").read_text())["traceEvents"]
    assert [event["pid"] for event in events if event["name"] == "all_reduce"] == [0, 1, 2, 3]


def cut_off_second_host():
    """Its packets vanish from now on, and no connection is closed or refused."""
    ip("-n", NAMESPACES[1], "route", "add", "blackhole", ADDRESSES[0])


def test_a_silent_host_ends_the_job_and_its_own_ranks(launcher, start):
    launcher.script("""
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        ready()
        while True:
            print("x" * 10000 * (rank == 3))  # fills the connection once the host is cut off
            time.sleep(0.05)
    """)
    process = start("job.py")
    launcher.wait_until_ready(process, 4)
    cut_off_second_host()
    cut_at = time.monotonic()
    far_ranks = [psutil.Process(int((launcher.folder / f"pid-{r}").read_text())) for r in (2, 3)]
    # A stopped launcher cannot end these ranks, and must not lose the ones that it can reach.
    process.send_signal(signal.SIGSTOP)
    assert not psutil.wait_procs(far_ranks, timeout=28)[1]
    stopped_for = time.monotonic() - cut_at
    process.send_signal(signal.SIGCONT)
    done = launcher.finish(process)
    assert time.monotonic() - cut_at - stopped_for < 60
    assert done.returncode != 0
    assert f"distrt: {ADDRESSES[1]} went silent: lost ranks 2, 3" in done.stderr


ZERO_3 = """
    import json, distrt as flow
    def stall(place):  # the test cuts this host off meanwhile
        if sys.argv[2:] == [place] and rank == 3 and state["step"] == 4:
            ready()
            wait_for("cut")
    fsync = os.fsync
    os.fsync = lambda file: (stall("save"), fsync(file))

    flow.manual_seed(0)
    world = flow.placement.all("cpu")
    layers = flow.nn.Linear(8, 18), flow.nn.Tanh(), flow.nn.Dropout(0.2), flow.nn.Linear(18, 3)
    model = flow.distribute(flow.nn.Sequential(*layers), world)
    optimizer = flow.optim.AdamW(model.parameters(), lr=0.01)
    flow.nn.parallel.enable_zero(model, optimizer, stage=3)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if flow.checkpoint.exists(sys.argv[1]):
        flow.checkpoint.load(sys.argv[1], state)
    while state["step"] < 6:
        optimizer.zero_grad()
        loss = model(flow.randn(10, 8, placement=world, sbp=flow.sbp.split(0))).square().mean()
        stall("step")
        loss.backward()
        optimizer.step()
        line = json.dumps([state["step"], flow.env.get_world_size(), loss.item()])
        if rank == 0:
            print(line)
        state["step"] += 1
        if state["step"] % 2 == 0:
            flow.checkpoint.save(sys.argv[1], state)
"""


@pytest.mark.parametrize(("place", "resumed_at"), [("step", 4), ("save", 2)])
def test_a_zero_3_job_outlives_a_host_with_the_same_losses(launcher, start, place, resumed_at):
    launcher.script(ZERO_3)
    unbroken = launcher.run("job.py", "unbroken")
    expected = [json.loads(line)[2] for line in unbroken.stdout.splitlines()]
    process = start("--max-restarts", 1, "--min-ranks", 2, "job.py", "run", place)
    launcher.wait_until_ready(process, 1)
    cut_off_second_host()
    (launcher.folder / "cut").touch()
    done = launcher.finish(process, timeout=180)
    assert done.returncode == 0, done.stderr
    steps, sizes, losses = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert steps == (*range(4), *range(resumed_at, 6))
    assert sizes == (4,) * 4 + (2,) * (6 - resumed_at)
    assert losses == pytest.approx([expected[step] for step in steps], rel=1e-5)
