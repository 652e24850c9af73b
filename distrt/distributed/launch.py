"""`python -m distrt.distributed.launch`: `distrt run` under OneFlow's and PyTorch's options."""

import argparse
import os
import sys

__all__: list[str] = []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m distrt.distributed.launch",
        description="Run a script on several ranks of this host, through `distrt run`.",
        allow_abbrev=False,
    )

    def spellings(name: str) -> list[str]:
        return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))

    add = parser.add_argument
    add(*spellings("nproc_per_node"), default="1", help="a number, gpu, cpu or auto (default: 1)")
    add("--nnodes", default="1", help="must be 1; see `distrt run --hosts`")
    add(*spellings("node_rank"), default="0", help="must be 0")
    add(*spellings("master_addr"), help="exported as MASTER_ADDR; MPI does not need it")
    add(*spellings("master_port"), help="exported as MASTER_PORT; MPI does not need it")
    add(*spellings("max_restarts"), default="0", help="run a failed job again this many times")
    add("--logdir", *spellings("log_dir"), help="also write each rank's output to this folder")
    add(*spellings("redirect_stdout_and_stderr"), action="store_true", help="as --logdir log")
    add(*spellings("use_env"), action="store_true", help="always so: ranks read LOCAL_RANK")
    add("--standalone", action="store_true", help="always so: no rendezvous service is needed")
    add("-m", "--module", action="store_true", help="the script is a module's name")
    add("program", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def _count_ranks(parser: argparse.ArgumentParser, wanted: str) -> str:
    if wanted not in ("gpu", "cpu", "auto"):
        if not wanted.isdecimal() or int(wanted) < 1:
            parser.error(f"--nproc_per_node takes a number from 1, gpu, cpu or auto, not {wanted}")
        return wanted
    from distrt_launch import _mpi, _probe

    gpus = 0 if wanted == "cpu" else _probe.ask("gpus")
    if wanted == "gpu" and not gpus:
        parser.error("--nproc_per_node gpu: this host has no GPU. Give a number, or auto")
    return str(gpus or _mpi.usable_cores())


def _main(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.nnodes not in ("1", "1:1") or options.node_rank != "0":
        parser.error(
            "MPI starts the ranks of every host from one command. Run this once, on one host: "
            "distrt run --hosts a:2,b:2 script.py"
        )
    if not options.program:
        parser.error("name a script")
    for name in ("master_addr", "master_port"):
        if getattr(options, name) is not None:
            os.environ[name.upper()] = getattr(options, name)
    words = ["-n", _count_ranks(parser, options.nproc_per_node)]
    words.append(f"--max-restarts={options.max_restarts}")
    if options.logdir or options.redirect_stdout_and_stderr:
        words.append(f"--log-dir={options.logdir or 'log'}")
    if options.module:
        words.append("-m")
    words += arguments[-len(options.program) :]
    # This process has imported distrt, which the launcher's must not have.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "distrt_launch", "run", *words])


if __name__ == "__main__":
    _main(sys.argv[1:])
