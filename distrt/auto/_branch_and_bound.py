"""The search itself: runs trials in the order of their lower bounds, until none can win."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from distrt._layout.formatting import format_bytes
from distrt._layout.sbp import B
from distrt._planning.observer import JobConfig
from distrt.auto._bounds import Bounds, Results, Trial
from distrt.auto._candidates import Candidates
from distrt.auto._estimates import Candidate, Estimates
from distrt.auto._fork import Fork
from distrt.auto._problem import Problem, SearchError
from distrt.auto._strategy import Strategy
from distrt.auto._survey import survey
from distrt.auto._trial import Measurement, Trials

#: Once something fits, the common layouts get this many trials in all, and the others half as many.
#: A large model gets fewer: enough for their forward passes to run `_MOST_OPS` ops. A limit on the
#: time would make the result depend on the machine.
_FEWEST_TRIALS, _MOST_TRIALS, _MOST_OPS = 10, 40, 20_000
#: When nothing is expected to fit, this many more trials look for the smallest peak.
_LAST_TRIALS = 8
_MOST_AT_ONCE = 4


def best_strategy(problem: Problem, job: JobConfig, memory: int) -> Strategy:
    return _Search(problem, job, memory).run()


class _Search:
    def __init__(self, problem: Problem, job: JobConfig, memory: int) -> None:
        self._problem, self._memory = problem, memory
        self._trials = Trials(problem, job)
        trace, self._recomputable = survey(problem, job, self._trials)
        estimates = Estimates(problem, job, trace)
        self._candidates = Candidates(problem, trace, estimates, job.gpus_per_node)
        self._results = Results(estimates, memory)
        affordable = _MOST_OPS // (max(len(trace.works), 1) * problem.micro_batches)
        self._budget = min(max(affordable, _FEWEST_TRIALS), _MOST_TRIALS)
        self._open: list[Trial] = []
        self._closed: set[Trial] = set()
        self._running: dict[Trial, Fork[Measurement]] = {}
        self._best: tuple[Trial, Measurement] | None = None
        self._failure: SearchError | None = None

    def run(self) -> Strategy:
        for candidate in self._candidates.initial():
            self._add(Trial(candidate, stage) for stage in self._stages(candidate))
        spare = _LAST_TRIALS
        try:
            while True:
                if hopeful := self._hopeful() or self._near_the_best():
                    self._try(hopeful)
                elif self._best is not None:
                    trial, found = self._best
                    strategy = self._strategy(trial)
                    strategy.peak_bytes, strategy.step_seconds = found.peak_bytes, found.seconds
                    return strategy
                elif spare and self._open:
                    self._try(self._by_peak())
                    spare -= 1
                else:
                    raise self._nothing_fits()
        finally:
            for fork in self._running.values():
                fork.end()

    def _stages(self, candidate: Candidate) -> Sequence[int]:
        axis, fixed = candidate.axes[candidate.zero_axis], self._problem.zero
        if fixed is not None:
            return () if axis.splits else fixed[:1]
        if axis.batch is B or candidate.mesh._shape[candidate.zero_axis] == 1:
            return (0,)
        if candidate.axes == (axis, axis) and not self._problem.keeps_mesh:
            # Without ZeRO, hybrid sharding is only data parallelism on a stranger mesh.
            return (1, 2, 3)
        # Stage 3 would gather the parameters that the axis splits.
        stages = (0, 1, 2) if self._problem.trains else (0,)
        return stages if axis.splits else (*stages, 3)

    def _add(self, trials: Iterable[Trial]) -> None:
        known = {*self._closed, *self._open}
        self._open += [trial for trial in dict.fromkeys(trials) if trial not in known]

    def _bounds(self) -> dict[Trial, Bounds]:
        return {trial: self._results.bounds(trial) for trial in self._open}

    def _hopeful(self) -> list[Trial]:
        """The open trials that may fit and beat the best so far, the most promising first."""
        is_common, bounds = self._candidates.is_common, self._bounds()
        hopeful = [trial for trial in bounds if bounds[trial].peak <= self._memory]
        if self._best is not None:
            spent = Counter(is_common(trial.candidate) for trial in self._closed)
            has_budget = {True: spent[True] < self._budget, False: spent[False] < self._budget // 2}
            hopeful = [trial for trial in hopeful if bounds[trial].seconds < self._best[1].seconds]
            hopeful = [trial for trial in hopeful if has_budget[is_common(trial.candidate)]]
        return sorted(
            hopeful, key=lambda trial: (not is_common(trial.candidate), bounds[trial].guess)
        )

    def _near_the_best(self) -> list[Trial]:
        """Open the best trial's other stages and its neighbours, and return the hopeful ones."""
        if self._best is None:
            return []
        candidate, stage, *_ = self._best[0]
        self._add(Trial(candidate, each) for each in self._stages(candidate))
        others = self._candidates.neighbours(candidate)
        self._add(Trial(each, stage) for each in others if stage in self._stages(each))
        return self._hopeful()

    def _by_peak(self) -> list[Trial]:
        """The open trials by their least peak. Those with recomputation, which know it, lead."""
        bounds = self._bounds()
        return sorted(bounds, key=lambda trial: (not trial.option, bounds[trial].peak))

    def _try(self, trials: Sequence[Trial]) -> None:
        """Run the first of `trials`, and learn from it."""
        trial = trials[0]
        self._open.remove(trial)
        self._closed.add(trial)
        try:
            found = self._measure(trials)
        except SearchError as error:
            self._failure = self._failure or error
            if not trial.stage and not trial.option:
                # The model's own code rules out this mesh or sbp, so the other stages would fail.
                self._open = [each for each in self._open if each.candidate != trial.candidate]
            return
        self._results.add(trial, found)
        fits = found.peak_bytes <= self._memory
        if fits and (self._best is None or found.seconds < self._best[1].seconds):
            self._best = trial, found
        self._add([self._results.closer_to_the_limit(trial)])
        if self._best is not None and self._best[0] == trial:
            self._add([self._results.trimmed(trial)])

    def _measure(self, trials: Sequence[Trial]) -> Measurement:
        """Measure the first of `trials`, while spare cores work on those that may come next.

        The results are used in the same order on any number of cores, so the choice is the same.
        """
        while len(self._running) > _MOST_AT_ONCE:
            self._running.pop(next(iter(self._running))).end()
        for trial in trials[: min(os.cpu_count() or 1, _MOST_AT_ONCE)]:
            if trial not in self._running:
                recomputable = () if trial.option else self._recomputable
                self._running[trial] = self._trials.start_trial(self._strategy(trial), recomputable)
        return self._running.pop(trials[0]).result()

    def _strategy(self, trial: Trial) -> Strategy:
        candidate = trial.candidate
        return Strategy(
            candidate.mesh,
            self._problem.batch_sbp(axis.batch for axis in candidate.axes),
            self._candidates.sbps(candidate),
            trial.stage,
            list(self._results.option(trial).modules),
            candidate.zero_axis,
        )

    def _nothing_fits(self) -> SearchError:
        if not self._results.measured:
            return self._failure or SearchError("no layout is possible with this ZeRO setting.")
        trial, found = min(self._results.measured.items(), key=lambda pair: pair[1].peak_bytes)
        uses = [f"{format_bytes(n)} of {use.replace('_', ' ')}" for use, n in found.memory.items()]
        table, _, _ = str(self._strategy(trial)).partition("\n\n")
        return SearchError(
            f"nothing fits in {format_bytes(self._memory)} per rank. The smallest peak that was "
            f"found is {format_bytes(found.peak_bytes)} ({found.peak_bytes} bytes): "
            f"{', '.join(uses)}. It comes from this strategy:\n{table}\n"
            "Use more ranks or autocast, or search with a smaller batch and accumulate gradients."
        )
