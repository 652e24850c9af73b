"""Host lists and host files, and how many ranks go to each host."""

import json
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from ._errors import LaunchError

# Host name to slots; None where the host was named once and without a count.
Slots = dict[str, int | None]

_ENTRY = re.compile(
    r"""(?P<host>\w[\w.-]*)
        (?: (?: \s*:\s* | \s+(?:slots|cpu|count)\s*=\s* | \s+ ) (?P<slots>\d+) )?
        (?: \s+ max[-_]slots\s*=\s* (?P<most>\d+) )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def parse_hosts(text: str) -> Slots:
    """Read a list such as `a:2,b:2`."""
    return _collect((("--hosts", entry) for entry in re.split(r"[,\n]", text)), "--hosts")


def read_hostfile(path: Path) -> Slots:
    """Read a host file in MPICH's or Open MPI's style."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read the host file {path}: {error.strerror}.") from None
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    entries = (
        (f"{path}, line {number}", line.partition("#")[0]) for number, line in enumerate(lines, 1)
    )
    return _collect(entries, str(path))


def _collect(entries: Iterable[tuple[str, str]], source: str) -> Slots:
    slots: Slots = {}
    for where, text in entries:
        entry = " ".join(text.split())
        if not entry:
            continue
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise LaunchError(
                f"{where}: cannot read {entry!r}. Write 'host', 'host:2' or 'host slots=2'."
            )
        host, written = match["host"], match["slots"] or match["most"]
        count = None if written is None else int(written)
        if count == 0:
            raise LaunchError(f"{where}: {host} has 0 slots. Give it at least 1, or remove it.")
        # Schedulers write a host once for each of its slots.
        slots[host] = (slots[host] or 1) + (count or 1) if host in slots else count
    if not slots:
        raise LaunchError(f"{source} names no host.")
    return slots


def assign_ranks(slots: Mapping[str, int | None], ranks: int | None) -> dict[str, int]:
    """Fill the hosts in order, or share the ranks evenly if no host has a count."""
    if ranks is not None and all(count is None for count in slots.values()):
        each, extra = divmod(ranks, len(slots))
        shares = {host: each + (index < extra) for index, host in enumerate(slots)}
    else:
        total = sum(count or 1 for count in slots.values())
        left = total if ranks is None else ranks
        if left > total:
            raise LaunchError(
                f"-n asks for {ranks} ranks, but the hosts have {total} slots. "
                "Lower -n, or give the hosts more slots."
            )
        shares = {}
        for host, count in slots.items():
            shares[host] = min(count or 1, left)
            left -= shares[host]
    return {host: share for host, share in shares.items() if share}


def is_this_host(host: str) -> bool:
    name = socket.gethostname().lower()
    return host.lower() in ("localhost", "127.0.0.1", name, name.partition(".")[0])
