"""Jobs under real Slurm and ssh, with the manual's batch script. CONTRIBUTING.md has the set-up."""

import os
import re

import pytest

from distrt_launch import _mpi
from tests.jobs import ROOT
from tests.launch.cluster import GPUS, NODES, Cluster, wait_until

pytestmark = pytest.mark.skipif(
    not os.environ.get("TEST_CLUSTER"), reason="needs root, Slurm and sshd: set TEST_CLUSTER=1"
)

WHERE = """
    import socket
    import distrt as flow
    total = flow.ones(1 << 18)
    flow.comm.all_reduce(total)
    print(socket.gethostname(), set(total.tolist()), os.environ.get("CUDA_VISIBLE_DEVICES"))
"""
# Trains for six steps. Given a file named `pause`, it waits for SIGTERM after three, and saves.
TRAIN = """
    import distrt as flow

    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    flow.manual_seed(0)
    everywhere = flow.placement.all("cpu")
    model = flow.nn.Linear(4, 1).to_global(everywhere, flow.sbp.broadcast)
    optimizer = flow.optim.Adam(model.parameters(), lr=0.1)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if Path("saved").exists():
        flow.checkpoint.load("saved", state)
    for step in range(state["step"], 6):
        if step == 3 and Path("pause").exists():
            ready()
            while not told:
                time.sleep(0.01)
            time.sleep(4)  # longer than an mpiexec waits before it kills the ranks
            flow.checkpoint.save("saved", {**state, "step": step})
            break
        loss = model(flow.randn(8, 4, placement=everywhere, sbp=flow.sbp.split(0))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        line = f"loss {step} {loss.item():.5f}"
        if rank == 0:
            print(line)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def run(cluster, launcher):
    """Runs a command on the first node, in the test's folder."""

    def run(*words, **env):
        process = launcher.start(*words, program=cluster.login(launcher.folder), env=env)
        stdout, stderr = process.communicate(timeout=120)
        return process.returncode, stdout, stderr

    yield run
    cluster.ask("scancel", "--me", "--full", "--signal=KILL")
    wait_until(cluster.is_idle)


def submit(run, launcher, *options, **env):
    """Submit the manual's script with one rank on each node, and return the job's id."""
    manual = (ROOT / "docs" / "launching.md").read_text()
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.S)
    (launcher.folder / "job.sh").write_text(script)
    sbatch = ["sbatch", "--parsable", "--output=log", "--ntasks-per-node=1", *options]
    status, job, errors = run(*sbatch, "job.sh", **env)
    assert status == 0, errors
    return job.strip()


def state_of(cluster, job):
    return cluster.ask("squeue", "--noheader", "--states=all", "--format=%T", "--job", job)


def log_when_over(cluster, launcher, job):
    wait_until(lambda: state_of(cluster, job) not in ("PENDING", "RUNNING", "COMPLETING"))
    return (launcher.folder / "log").read_text()


def lines_of(kind, text):
    return sorted(line for line in text.splitlines() if line.startswith(kind))


def start_training(run, launcher, nodes, *options):
    """Submit a job, and return its id once it is waiting for SIGTERM."""
    launcher.script(TRAIN, "train.py")
    (launcher.folder / "pause").touch()
    job = submit(run, launcher, f"--nodes={nodes}", *options)
    wait_until(lambda: len(list(launcher.folder.glob("ready-*"))) == nodes)
    (launcher.folder / "pause").unlink()
    return job


def test_hosts_are_reached_over_ssh(run, launcher):
    launcher.script(WHERE)
    command = ["distrt", "run", "--hosts", "node1:2,node2:1", "job.py"]
    status, stdout, stderr = run(*command, CUDA_VISIBLE_DEVICES="3")
    assert status == 0, stderr
    assert lines_of("node", stdout) == ["node1 {3.0} 3", "node1 {3.0} 3", "node2 {3.0} None"]


def test_a_failure_comes_back_over_ssh_and_leaves_no_process(run, launcher):
    launcher.script("import distrt as flow; 1 / (1 - rank); flow.comm.barrier()")
    status, _, stderr = run("distrt", "run", "--hosts", "node1,node2", "job.py")
    assert status == 1 and "rank 1 on node2" in stderr and "ZeroDivisionError" in stderr
    assert not launcher.end_survivors(patience=20)


@pytest.mark.parametrize("default", ["none", "pmi2", "pmix"])
def test_the_manuals_script_runs_whatever_protocol_the_site_prefers(
    cluster, run, launcher, default
):
    launcher.script(WHERE, "train.py")
    job = submit(run, launcher, SLURM_MPI_TYPE=default)
    log = log_when_over(cluster, launcher, job)
    gpus = ",".join(map(str, range(GPUS)))
    assert lines_of("node", log) == [f"{node} {{2.0}} {gpus}" for node in NODES], log
    assert state_of(cluster, job) == "COMPLETED"


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("partition", ["normal", "warned"])
def test_a_pre_empted_job_resumes_with_the_same_losses(cluster, run, launcher, partition, nodes):
    launcher.script(TRAIN, "train.py")
    _, unbroken, _ = run("distrt", "run", "-n", nodes, "train.py")
    job = start_training(run, launcher, nodes, f"--partition={partition}")
    run("sbatch", "--wait", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert (launcher.folder / "saved").exists(), (launcher.folder / "log").read_text()
    if partition == "warned" and state_of(cluster, job) == "FAILED":
        run("scontrol", "requeue", job)
    run("scontrol", "update", f"job={job}", "StartTime=now")
    log = log_when_over(cluster, launcher, job)
    assert lines_of("loss", log) == unbroken.splitlines() and log.count("loss") == 6, log


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("ending", ["scancel", "time limit"])
def test_a_job_that_slurm_ends_has_time_to_save(cluster, run, launcher, ending, nodes):
    job = start_training(run, launcher, nodes)
    if ending == "scancel":
        run("scancel", job)
    else:
        run("scontrol", "update", f"job={job}", "TimeLimit=2")
    log = log_when_over(cluster, launcher, job)
    assert (launcher.folder / "saved").exists() and "stopped by SIGTERM" in log, log


@pytest.mark.parametrize("protocol", ["none", "pmi2", "pmix"])
def test_srun_starts_the_ranks_if_it_speaks_the_librarys_protocol(run, launcher, protocol):
    (launcher.folder / "job.py").write_text("import os\nif True:" + WHERE)
    command = ["srun", f"--mpi={protocol}", "--nodes=2", "--ntasks-per-node=2", "python", "job.py"]
    status, stdout, stderr = run(*command)
    is_mpich = _mpi.find_library().family == _mpi.MPICH
    if protocol == ("pmi2" if is_mpich else "pmix"):
        assert status == 0, stderr
        assert lines_of("node", stdout) == sorted(2 * [f"{node} {{4.0}} None" for node in NODES])
    else:
        assert status != 0 and not stdout
        assert "the launcher does not match the MPI library" in stderr
