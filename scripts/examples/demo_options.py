"""The demo's command line and text. As a program, it checks them and then starts the ranks."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn


@dataclass(frozen=True)
class Options:
    ranks: int = 2
    parallel: str = "data"
    steps: int = 400
    text: Path | None = None
    autocast: bool = True
    eager: bool = False
    dropout: float = 0.1
    checkpoint: Path | None = None

    batch_size: int = 16
    #: Used only with --parallel pipeline.
    micro_batches: int = 4
    context_length: int = 64
    width: int = 192
    layers: int = 3
    #: Twelve heads divide evenly among 1, 2, 3, 4, 6 or 12 ranks.
    heads: int = 12

    def mesh_shape(self) -> tuple[int, ...]:
        """Where there are two axes, the first splits the batch and the second the model."""
        ranks = self.ranks
        groups = [size for size in range(1, self.heads + 1) if self.heads % size == 0]
        if self.parallel == "both":
            if ranks == 1:
                return 1, 1
            for size in groups:
                if 1 < size < ranks and ranks % size == 0:
                    return ranks // size, size
            raise ValueError(
                f"--parallel both needs a grid of ranks, such as --ranks 4 or 6, not {ranks}"
            )
        if self.parallel == "tensor" and ranks not in groups:
            raise ValueError(
                f"--parallel tensor shares {self.heads} heads evenly, so --ranks must be one of "
                f"{', '.join(map(str, groups))}, not {ranks}"
            )
        return (ranks,)

    def read_text(self) -> str:
        if self.text is None:
            from pydoc_data.topics import topics

            manual = "\n".join(topics[name] for name in sorted(topics))
            # Shorten long runs of padding and rules, which a small model would repeat for ever.
            return re.sub(r"([-=*~ ])\1{3,}", r"\1\1\1", manual)
        text = _decoded(self.text)
        if not text:
            raise ValueError(f"{self.text} is empty")
        if len(text) <= self.context_length:
            raise ValueError(
                f"{self.text} is too short: it has {len(text)} characters, and training needs at "
                f"least {self.context_length + 1}"
            )
        return text


def _decoded(path: Path) -> str:
    try:
        # Every rank reads the text, and a pipe gives it only once.
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot read {path}: it is not a regular file")
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not valid {error.encoding.upper()} near byte {error.start}: "
            "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text: save it as UTF-8")
    return text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.splitlines())}\n")


def parse(arguments: list[str]) -> Options:
    """Exits with a one-line error if the demo cannot run with these arguments."""
    parser = _Parser(
        prog="scripts/demo.sh",
        description="Train a small GPT on several ranks, on the GPU if there is one.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="default: 2, or 4 with --parallel both")
    add(
        "--parallel",
        choices=["data", "tensor", "both", "zero", "sequence", "pipeline", "auto"],
        help="data (the default) splits the batch, tensor each layer, and both does both; zero "
        "splits the batch and all training state; sequence splits each row by position; "
        "pipeline gives each rank some of the layers; auto lets flow.auto.search choose",
    )
    add("--steps", type=int, metavar="K", help=f"default: {Options.steps}")
    add("--text", type=Path, metavar="FILE", help="UTF-8 or UTF-16; default: Python's manual")
    add("--no-autocast", dest="autocast", action="store_false", help="compute in float32")
    add("--eager", action="store_true", help="dispatch every op, rather than replay an nn.Graph")
    add("--dropout", type=float, metavar="P", help=f"default: {Options.dropout}")
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and resume from there")
    given = vars(parser.parse_args(arguments))
    if given.get("parallel") == "both":
        given.setdefault("ranks", 4)
    options = Options(**given)

    for name, count in (("--ranks", options.ranks), ("--steps", options.steps)):
        if count < 1:
            parser.error(f"{name} must be at least 1, not {count}")
    if not 0 <= options.dropout < 1:
        parser.error(f"--dropout must be from 0 to below 1, not {options.dropout}")
    try:
        options.mesh_shape()
        options.read_text()
    except ValueError as error:
        parser.error(str(error))
    return options


if __name__ == "__main__":
    run = [sys.executable, "-m", "distrt_launch", "run", "-n", str(parse(sys.argv[1:]).ranks)]
    os.execv(sys.executable, [*run, str(Path(__file__).with_name("demo.py")), *sys.argv[1:]])
