"""Starting ranks: arguments, environment, input and output."""

import json
import os
import pty
import subprocess
import sys

import pytest

AWKWARD = ["--", "-n", "3", ":", "two words", "", "it's", '"q"', "$HOME", "*", "é\n", "-m", "--"]
DESCRIBE = """
    import json, __main__
    spec = __spec__ and __spec__.name
    facts = [sys.argv, sys.path, __name__, __file__, spec, sorted(vars(__main__))]
    print(json.dumps(facts))
"""


@pytest.mark.parametrize("program", [["my app/tool.py"], ["-m", "app.tool"], ["app"]])
def test_a_script_sees_what_python_would_show_it(launcher, program):
    for name in ("my app/tool.py", "app/tool.py", "app/__main__.py"):
        launcher.script(DESCRIBE, name)
    plain = launcher.run(*program, *AWKWARD, program=[sys.executable], env={"RANK": "0"})
    done = launcher.run("-n", 2, *program, *AWKWARD)
    assert json.loads(plain.stdout)[0][1:] == AWKWARD
    assert (done.returncode, done.stdout, done.stderr) == (0, plain.stdout * 2, "")


def test_more_ranks_than_cores_form_one_world_and_know_their_place_before_any_import(launcher):
    launcher.script("""
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "DISTRT_TIMEOUT"]
        before = [os.environ[name] for name in names]
        import distrt as flow
        print(*before, flow.env.get_rank(), flow.env.get_world_size())
    """)
    done = launcher.run("-n", 3, "--timeout", 77, "job.py", env={"RANK": "9", "WORLD_SIZE": "10"})
    assert sorted(done.stdout.splitlines()) == [f"{r} {r} 3 77.0 {r} 3" for r in range(3)]
    assert done.returncode == 0


@pytest.mark.parametrize(("given", "used"), [("", "0"), ("7", "7")])
def test_all_ranks_hash_strings_alike(launcher, given, used):
    launcher.script("print(os.environ['PYTHONHASHSEED'], hash('weight'))")
    first, second = launcher.run(
        "-n", 2, "job.py", env={"PYTHONHASHSEED": given}
    ).stdout.splitlines()
    assert first == second
    assert first.split()[0] == used


def test_without_a_gpu_the_default_is_one_rank_and_spawned_workers_run(launcher):
    launcher.script("""
        import multiprocessing
        def double(x): return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(os.environ["WORLD_SIZE"], pool.map(double, [1, 2]))
    """)
    done = launcher.run("job.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout, done.stderr) == (0, "1 [2, 4]\n", "")


def test_rank_0_alone_reads_standard_input(launcher):
    launcher.script("print(rank, len(sys.stdin.read()))")
    process = launcher.start("-n", 2, "job.py", stdin=subprocess.PIPE)
    done = launcher.finish(process, typed="x" * 1_000_000)
    assert sorted(done.stdout.splitlines()) == ["0 1000000", "1 0"]


def test_tagged_lines_stay_whole_and_are_logged(launcher):
    launcher.script("""
        for _ in range(200):
            print(str(rank) * 5000)
        print("complaint", file=sys.stderr)
        print("unfinished", end="")
    """)
    done = launcher.run("-n", 2, "--tag-output", "--log-dir", "my logs/today", "job.py")
    for rank in range(2):
        lines = [line for line in done.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert lines == [f"[{rank}] " + str(rank) * 5000] * 200 + [f"[{rank}] unfinished"]
        log = (launcher.folder / f"my logs/today/rank-{rank}.log").read_text()
        assert log.replace("complaint\n", "", 1) == f"{str(rank) * 5000}\n" * 200 + "unfinished"
    assert sorted(done.stderr.splitlines()) == ["[0] complaint", "[1] complaint"]


def test_a_line_that_is_printed_in_parts_is_not_mixed_with_another(launcher):
    launcher.script("""
        if rank == 0:
            print("working", end="... ", flush=True)
            ready()
        wait_for("ready-0")
        time.sleep(0.3 if rank else 0.6)
        print("other" if rank else "finished")
        print("no newline", end="")
    """)
    lines = launcher.run("-n", 2, "job.py").stdout.splitlines()
    assert sorted(lines) == ["no newline", "no newline", "other", "working... finished"]


def test_ranks_see_the_terminal(launcher):
    launcher.script("print(sys.stdout.isatty(), sys.stderr.isatty(), file=sys.stderr)")
    screen, terminal = pty.openpty()
    done = launcher.run("-n", 2, "job.py", stdout=terminal)
    os.close(screen)
    os.close(terminal)
    assert done.stderr == "True False\n" * 2


def test_a_reader_that_leaves_ends_the_job_quietly(launcher):
    launcher.script("while True: print('more')")
    reader, writer = os.pipe()
    os.close(reader)
    done = launcher.run("-n", 2, "job.py", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot find the script missing.py"),
        (["python", "job.py"], "Leave out `python`"),
        (["-n", "0", "job.py"], "at least 1, got '0'"),
        (["--timeout", "nan", "job.py"], "seconds above 0"),
        (["--grace", "soon", "job.py"], "0 or more seconds"),
        (["-n", "2", "--min-ranks", "3", "job.py"], "--min-ranks is 3, but the job's size is 2"),
        (["--hosts", "a", "--hostfile", "b", "job.py"], "not allowed with"),
        (["--hostfile", "missing", "job.py"], "cannot read the host file missing"),
        (["--log-dir", "job.py", "job.py"], "cannot write logs to job.py"),
    ],
)
def test_bad_options_are_explained(launcher, words, message):
    launcher.script("print('ran')")
    done = launcher.run(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_launcher_loads_neither_distrt_nor_mpi(launcher):
    launcher.script("")
    source = (
        "import sys; from distrt_launch.cli import main; status = main(['run', 'job.py']); "
        "print(status, {'distrt', 'mpi4py', 'numpy'} & set(sys.modules))"
    )
    assert launcher.run(program=[sys.executable, "-c", source]).stdout == "0 set()\n"


class TestOneFlowStyle:
    PROGRAM = (sys.executable, "-m", "distrt.distributed.launch")

    def test_ranks_start_with_the_usual_variables(self, launcher):
        launcher.script("""
            import distrt as flow
            names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"]
            print(*map(os.environ.get, names), flow.env.get_world_size(), sys.argv[1:])
            sys.exit(3 * rank)
        """)
        options = ["--nproc_per_node", 2, "--nnodes=1", "--master-port", 29500, "--use_env"]
        done = launcher.run(*options, "job.py", *AWKWARD, program=self.PROGRAM)
        assert sorted(done.stdout.splitlines()) == [f"{r} {r} 2 29500 2 {AWKWARD}" for r in (0, 1)]
        assert done.returncode == 3

    def test_several_nodes_are_pointed_to_distrt_run(self, launcher):
        done = launcher.run("--nnodes", 2, "job.py", program=self.PROGRAM)
        assert done.returncode == 2
        assert "distrt run --hosts" in done.stderr
