"""The peak resident memory of this process."""

from pathlib import Path


def peak_resident_bytes() -> int:
    """`getrusage` would not do: its peak starts from that of the parent process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
