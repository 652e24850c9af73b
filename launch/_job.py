"""Runs a job, and starts it again after a failure, on the hosts that still answer."""

import contextlib
import os
import resource
import subprocess
import tempfile
import time

from . import _environment, _hosts, _processes, _signals, _wire
from ._attempt import Attempt, Job
from ._outcome import report_stop
from ._output import Output
from ._trace import Trace

_ANSWER_SECONDS = 20.0


def run(job: Job) -> int:
    """Run the job, again after each failure while restarts are left, and return its status."""
    _reserve_descriptors(job.ranks)
    _processes.adopt_orphans()
    signals = _signals.Received()
    output = Output(job.ranks, job.tag_output, job.log_dir)
    with contextlib.closing(output), _signals.catching(signals.add):
        hosts = _hosts.assign_ranks(job.slots, job.ranks)
        if job.min_ranks < job.ranks and not (hosts := _choose_hosts(job, output, signals)):
            return report_stop(output, signals.stops[0]) if signals.stops else 1
        for restarts in range(job.max_restarts + 1):
            attempt = Attempt(job, hosts, output, restarts, signals)
            status = attempt.run()
            if status == 0 or signals.stops or restarts == job.max_restarts:
                break
            previous = hosts
            if not attempt.ran_in_full:
                hosts = _choose_hosts(job, output, signals)
            if signals.stops:
                status = report_stop(output, signals.stops[0])
                break
            if not hosts or (hosts == previous and not attempt.started):
                break
            output.say(f"distrt: restarting the job ({restarts + 1} of {job.max_restarts}).")
        if job.trace is not None and attempt.started:
            _write_trace(job.trace, output)
        return status


def _choose_hosts(job: Job, output: Output, signals: _signals.Received) -> dict[str, int]:
    """The number of ranks for each host that answers. Empty if the job cannot go on."""
    absent = _absent_hosts(job, signals)
    if signals.stops:
        return {}
    slots = {host: count for host, count in job.slots.items() if host not in absent}
    ranks = min(job.ranks, sum(slots.values()))
    news = f"distrt: no answer from {', '.join(absent)}."
    if ranks < job.min_ranks:
        output.say(
            f"{news} That leaves slots for {ranks} of {job.ranks} ranks, "
            f"and --min-ranks is {job.min_ranks}."
        )
        return {}
    hosts = _hosts.assign_ranks(slots, ranks)
    if absent:
        output.say(f"{news} Going on with {ranks} of {job.ranks} ranks, on {', '.join(hosts)}.")
    return hosts


def _absent_hosts(job: Job, signals: _signals.Received) -> list[str]:
    """The listed hosts on which mpiexec cannot start a process now."""
    spared = _processes.children()
    environment = _environment.for_mpiexec(one_host=False)
    with tempfile.TemporaryDirectory(prefix="distrt-", ignore_cleanup_errors=True) as scratch:
        try:
            trials = {
                host: subprocess.Popen(
                    [*job.mpiexec.command({host: 1}, False, environment), "true"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    # Open MPI jobs that start together would race to make and remove one folder.
                    env=environment | {"OMPI_MCA_orte_local_tmpdir_base": f"{scratch}/{host}"},
                    start_new_session=True,
                )
                for host in job.slots
                if not _hosts.is_this_host(host)
            }
            deadline = time.monotonic() + _ANSWER_SECONDS
            for trial in trials.values():
                while trial.poll() is None and time.monotonic() < deadline and not signals.stops:
                    time.sleep(0.05)
            return [host for host, trial in trials.items() if trial.returncode != 0]
        finally:
            _processes.end_descendants(spared)


def _write_trace(trace: Trace, output: Output) -> None:
    def on_signal(number: int, frame: object) -> None:
        if number in _signals.STOP:
            trace.give_up()

    with _signals.catching(on_signal):
        trace.write(output)
        trace.forget()


def _reserve_descriptors(ranks: int) -> None:
    # Fill any closed standard stream, or a socket would take its number and be passed to ranks.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _wire.STDERR:
        os.set_inheritable(spare, True)
    os.close(spare)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * ranks + 256
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else hard, hard))
