"""Formats names, ranks, sizes and times for error messages and reports."""

from collections.abc import Iterable

GAP = "..."


def printable(text: str) -> str:
    """Escape control characters, which would command a terminal and are not allowed in XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_torch_tensor(kind: type) -> bool:
    """Whether `kind` is one of PyTorch's own tensor classes. This does not import PyTorch."""
    return kind.__module__.partition(".")[0] == "torch" and hasattr(kind, "__torch_function__")


def type_name(kind: type, advice: str = "") -> str:
    """The end of an error about a value that is not a tensor: its type, and then what to do."""
    if is_torch_tensor(kind):
        return (
            "a torch.Tensor. That is PyTorch's, and distrt needs a distrt.Tensor: "
            "convert it with flow.from_torch(tensor)."
        )
    return f"{kind.__name__}. {advice}".rstrip()


def name_ranks(ranks: Iterable[int]) -> str:
    """List every rank, as in "ranks 0, 1, 2". Errors use this, so that no rank is hidden."""
    ordered = sorted(ranks)
    return f"{_noun(ordered)} {', '.join(map(str, ordered))}"


def sum_up_ranks(ranks: Iterable[int]) -> str:
    """Abbreviate the ranks, as in "ranks 0-511", for tables and diagrams."""
    ordered = sorted(ranks)
    return f"{_noun(ordered)} {rank_list(ordered)}"


def _noun(ranks: list[int]) -> str:
    return "rank" if len(ranks) == 1 else "ranks"


def rank_list(ranks: Iterable[int]) -> str:
    """Such as "0, 2", "0-5, 9-11" or "0, 8, ..., 504"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if not runs or runs[-1][-1] != rank - 1:
            runs.append([])
        runs[-1].append(rank)
    texts: list[str] = []
    for run in runs:
        texts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ", ".join(elided(texts))


def elided(texts: list[str]) -> list[str]:
    return texts if len(texts) <= 4 else [*texts[:2], GAP, texts[-1]]


def format_bytes(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        nbytes /= 1024
        if nbytes < 1024:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.1f} TiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
