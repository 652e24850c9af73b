"""Runs a job on two network namespaces that stand for hosts. It needs root and iproute2."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ADDRESSES = ("192.0.2.1", "192.0.2.2")
#: Stands in for ssh. Each host has its own name and /dev/shm, so MPI has to use the link.
_REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}-$host unshare --uts --mount --ipc \\
    sh -c "hostname $host; mount -t tmpfs none /dev/shm; $*"
"""


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def run_on_two_hosts(ranks_per_host: int, *script: str) -> int:
    """Run `script`, with its arguments, on new hosts. Returns the job's exit status."""
    prefix = f"distrt-{os.getpid()}"
    first, second = names = [f"{prefix}-{address}" for address in ADDRESSES]
    with tempfile.TemporaryDirectory() as folder:
        shell, hosts = Path(folder, "ssh"), Path(folder, "hosts")
        shell.write_text(_REMOTE_SHELL.format(prefix=prefix))
        shell.chmod(0o755)
        hosts.write_text("".join(f"{address}:{ranks_per_host}\n" for address in ADDRESSES))
        env = os.environ | {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(shell)}
        job = [sys.executable, "-m", "distrt_launch", "run", "--hostfile", str(hosts), *script]
        try:
            for name in names:
                _ip(f"netns add {name}")
            _ip(f"-n {first} link add eth0 mtu 9000 type veth peer eth0 mtu 9000 netns {second}")
            for name, address in zip(names, ADDRESSES, strict=True):
                _ip(f"-n {name} address add {address}/24 dev eth0")
                for device in ("lo", "eth0"):
                    _ip(f"-n {name} link set {device} up")
            command = [str(shell), ADDRESSES[0], shlex.join(job)]
            return subprocess.run(command, env=env, timeout=900).returncode
        finally:
            for name in names:
                subprocess.run(["ip", "netns", "delete", name])


def bytes_sent() -> int:
    """What the calling rank's host has sent over the link so far."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)
