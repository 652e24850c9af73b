"""Jobs across two network namespaces that stand for hosts. Run as root with TEST_TWO_HOSTS=1."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.jobs import _marked_processes

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_TWO_HOSTS"), reason="needs root and iproute2: set TEST_TWO_HOSTS=1"
)

ADDRESSES = ("192.0.2.1", "192.0.2.2")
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
    prefix = f"distrt-{os.getpid()}"
    first, second = (f"{prefix}-{address}" for address in ADDRESSES)
    shell = launcher.folder / "ssh"
    shell.write_text(REMOTE_SHELL.format(prefix=prefix))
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
