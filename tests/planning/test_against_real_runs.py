"""Plans agree with real runs: exactly in their transfers, and closely in their memory."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.jobs import run_job

SCRIPT = Path(__file__).with_name("modes.py")
SPLITS = ["data", "tensor", "zero1", "zero2", "zero3", "sequence", "experts", "pipeline"]
#: These have two axes of ranks.
ON_A_GRID = ["both", "pipeline+data"]


def totals(rows):
    counts, sizes = Counter(), Counter()
    for *key, count, nbytes in rows:
        counts[tuple(key)] += count
        sizes[tuple(key)] += nbytes
    return counts, sizes


@pytest.mark.parametrize("ranks", [2, 4])
def test_gpt_in_every_mode(ranks, plan, tmp_path):
    splits = SPLITS + ON_A_GRID * (ranks == 4) + ["ddp"]
    modes = [split + suffix for split in splits for suffix in ("", "-graph")]
    script = tmp_path / "job.py"
    script.write_text(SCRIPT.read_text())
    job = run_job(script.read_text(), ranks, args=["--measure", tmp_path, *modes], timeout=300)
    assert job.returncode == 0, job.output
    real = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]

    for mode in modes:
        groups = plan("-n", ranks, "--device=cpu", script, mode)["groups"]
        assert sorted(rank for group in groups for rank in group["ranks"]) == list(range(ranks))
        for group in groups:
            keys = ("line", "op", "kind", "count", "bytes")
            planned = totals([row[key] for key in keys] for row in group["transfers"])
            assert planned[0], mode
            for rank in group["ranks"]:
                measured = real[rank][mode]
                traced = totals([*key, 1, nbytes] for *key, nbytes in measured["transfers"])
                assert planned == traced, (mode, rank)
                assert abs(group["peak_bytes"] / measured["peak"] - 1) < 0.15, (mode, rank)
