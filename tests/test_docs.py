"""The manual's code runs and prints what the manual shows, and its links and API page are right.

A page's Python samples run in order, in one namespace. A text block is checked against the sample
before it if a comment stands above it, such as `<!-- Printed by see.py on 2 ranks. -->`. A comment
that ends `on 2 ranks, as it fails.` makes the sample a job of its own.

The samples that name `HUB_MODEL` download nothing. They run beside a folder of that name with a
tiny model in it, and a folder comes before the hub.
"""

import linecache
import re
from pathlib import Path

import pytest

import distrt as flow
from scripts import api_docs
from tests.checkpoint.support import from_all_ranks, on_rank_0
from tests.jobs import run_job
from tests.models.tiny_llama import write_tiny_llama

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^(?:<!-- (Printed[^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
CAPTION = re.compile(r"Printed by (\S+) on (\d+) ranks(, as it fails)?\.")


class Sample:
    def __init__(self, page, number, code):
        self.page, self.code, self.filename = page, code, f"{page.name} sample {number}"
        self.ranks = self.output = None
        self.fails = False


def text_of(page):
    return page.read_text(encoding="utf-8")


def samples_of(page):
    samples = []
    for caption, language, body in BLOCK.findall(text_of(page)):
        if language == "python":
            samples.append(Sample(page, len(samples) + 1, body))
        elif caption:
            last = samples[-1]
            last.filename, ranks, fails = CAPTION.fullmatch(caption).groups()
            last.ranks, last.fails, last.output = int(ranks), bool(fails), body
    return samples


def without_times(text):
    return re.sub(r" +\d+\.\d\d m?s\b", " TIME", text)


SAMPLES = [sample for page in PAGES for sample in samples_of(page)]
RUNNING = [sample for sample in SAMPLES if not sample.fails]


@pytest.mark.mpi
@pytest.mark.parametrize("page", sorted({s.page for s in RUNNING}), ids=lambda page: page.name)
def test_a_pages_samples_run_and_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(from_all_ranks(tmp_path)[0])
    if any(HUB_MODEL in sample.code for sample in samples_of(page)):
        on_rank_0(lambda: write_tiny_llama(HUB_MODEL))
    flow.manual_seed(0)
    names, shown, printed = {"__name__": "__main__"}, [], []
    for sample in (sample for sample in RUNNING if sample.page == page):
        # A trace's report quotes the source.
        source = (len(sample.code), None, sample.code.splitlines(True), sample.filename)
        monkeypatch.setitem(linecache.cache, sample.filename, source)
        exec(compile(sample.code, sample.filename, "exec"), names)
        output = capsys.readouterr().out
        if (flow.env.get_rank(), flow.env.get_world_size()) == (0, sample.ranks):
            shown.append(without_times(sample.output))
            printed.append(without_times(output))
    assert printed == shown


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.fails], ids=lambda s: s.page.name)
def test_a_failing_sample_gives_the_report_that_is_shown(sample):
    job = run_job(sample.code, sample.ranks)
    assert job.returncode != 0
    assert sample.output in re.sub(r"\S*/job\.py", sample.filename, job.stderr)


def test_the_tutorial_resumes_on_three_ranks_with_the_loss_that_it_shows(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    code = "".join(sample.code for sample in samples_of(page))
    for ranks in (2, 3):
        job = run_job(f"import os\nos.chdir({str(tmp_path)!r})\n{code}", ranks)
        assert job.returncode == 0, job.output
    last_line = job.stdout.splitlines()[-1]
    assert last_line.startswith("after 4 epochs") and last_line in text_of(page)


def test_no_sample_or_output_is_overlooked():
    everything = "".join(map(text_of, PAGES))
    assert len(re.findall(r"(?:```|~~~) *py", everything, re.I)) == len(SAMPLES)
    outputs = [sample for sample in SAMPLES if sample.output]
    assert everything.count("<!-- Printed") == len(outputs)
    assert {sample.ranks for sample in outputs} <= {1, 2, 3, 4}
    assert README in {sample.page for sample in outputs}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", text_of(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", text_of(README), re.M)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_api_page_is_current():
    assert text_of(api_docs.PAGE) == api_docs.render(), "run python scripts/api_docs.py"
