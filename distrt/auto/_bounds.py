"""Keeps the trials' results, and bounds the time and memory of those that have not run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from distrt.auto._estimates import Candidate, Estimates
from distrt.auto._recomputation import Option
from distrt.auto._trial import Measurement

#: Estimated times and peaks are lowered by this factor before they rule a trial out.
_MARGIN = 0.95
#: The share of the estimated transfers that a bound leaves out. A partial sum may be reduced later,
#: when it is smaller, or together with another.
_UNSURE = 0.5
#: A module that is expected to save less than this share of the memory may really save nothing.
_NOISE = 0.002


class Trial(NamedTuple):
    candidate: Candidate
    stage: int
    #: What is recomputed: a number, from 1, among the options that the plain trial has found.
    option: int = 0
    #: The modules of that option that are not recomputed after all.
    dropped: tuple[str, ...] = ()

    @property
    def plain(self) -> Trial:
        """The same trial without recomputation."""
        return self._replace(option=0, dropped=())


class Bounds(NamedTuple):
    """These hold for a trial, and for those that it may lead to by recomputing more."""

    seconds: float
    peak: float
    #: The time that is expected, which orders the trials.
    guess: float


class Results:
    def __init__(self, estimates: Estimates, memory: int) -> None:
        self._estimates, self._memory = estimates, memory
        self.measured: dict[Trial, Measurement] = {}
        #: For each candidate, its plain trial with the highest stage.
        self._samples: dict[Candidate, Trial] = {}
        #: The least measured time of both passes, over the estimate for the forward pass.
        self._passes: float = estimates.passes
        #: For each stage, the least by which a step took longer than its bound.
        self._overheads: dict[int, float] = {}

    def add(self, trial: Trial, found: Measurement) -> None:
        self.measured[trial] = found
        if not trial.option:
            known = self._samples.get(trial.candidate, trial)
            self._samples[trial.candidate] = max(known, trial, key=lambda each: each.stage)
            forward = self._estimates.compute_seconds(trial.candidate)
            self._passes = min(self._passes, found.compute_seconds / (forward or 1))
            least = self._seconds(trial, found.compute_seconds, found.blocking_seconds)
            overhead = self._overheads.get(trial.stage, math.inf)
            self._overheads[trial.stage] = min(overhead, found.seconds - least)

    def option(self, trial: Trial) -> Option:
        options = self.measured[trial.plain].options if trial.option else []
        return _numbered(options, trial.option).without(trial.dropped)

    def closer_to_the_limit(self, trial: Trial) -> Trial:
        """The least recomputation that should fit, given the peak that `trial` has shown."""
        excess = self.measured[trial].peak_bytes - self._memory
        options = self.measured[trial.plain].options
        number = _saving(options, self.option(trial).saved_bytes + excess)
        return trial if trial.dropped else trial._replace(option=number)

    def trimmed(self, trial: Trial) -> Trial:
        """`trial` without the recomputation that the memory which it left over makes needless."""
        spare = (1 + _NOISE) * self._memory - self.measured[trial].peak_bytes
        return trial._replace(dropped=trial.dropped + self.option(trial).needless(spare))

    def bounds(self, trial: Trial) -> Bounds:
        if trial.option:
            plain, option = self.measured[trial.plain], self.option(trial)
            seconds = max(plain.seconds, plain.busy_seconds + _MARGIN * option.seconds)
            # It is likely to fit, and its time then rules out many others, so it goes first.
            return Bounds(
                seconds, _MARGIN * plain.peak_bytes - option.saved_bytes / _MARGIN, guess=0
            )

        candidate, estimates = trial.candidate, self._estimates
        parameters, gradients, moments = estimates.state_bytes(candidate, trial.stage)
        peak = parameters + gradients + moments
        if sample := self._samples.get(candidate):
            found = self.measured[sample]
            activations = found.peak_bytes - sum(estimates.state_bytes(candidate, sample.stage))
            if sample.stage > trial.stage:
                activations -= estimates.bytes_in_transit(candidate, sample.stage)
            expected = _MARGIN * (parameters + moments + activations)
            option = _numbered(found.options, _saving(found.options, expected - self._memory))
            peak = max(peak, expected - option.saved_bytes / _MARGIN)
            compute, blocking = found.compute_seconds + option.seconds, found.blocking_seconds
            unsure = 0.0
        else:
            compute = self._passes * estimates.compute_seconds(candidate)
            compute += self._least_recomputation(candidate, self._memory - parameters - moments)
            blocking = estimates.blocking_seconds(candidate)
            unsure = _UNSURE * blocking
        seconds = self._seconds(trial, compute, blocking)
        guess = seconds + self._overheads.get(trial.stage, 0)
        return Bounds(_MARGIN * (seconds - unsure), peak, guess)

    def _seconds(self, trial: Trial, compute: float, blocking: float) -> float:
        return (
            self._estimates.with_data_parallelism(trial.candidate, trial.stage, compute) + blocking
        )

    def _least_recomputation(self, candidate: Candidate, room: float) -> float:
        """The seconds that it takes to fit the activations in `room`, judging by the first trial.

        No candidate is expected to divide the activations better than it divides the work.
        """
        first = next(iter(self._samples.values()), None)
        if first is None or not (options := self.measured[first].options):
            return 0.0
        work = self._estimates.compute_seconds
        scale = min(work(candidate) / work(first.candidate), 1)
        excess = _MARGIN * options[-1].saved_bytes - room / scale
        return scale * _numbered(options, _saving(options, excess)).seconds


def _numbered(options: Sequence[Option], number: int) -> Option:
    return options[number - 1] if number else Option({}, 0)


def _saving(options: Sequence[Option], nbytes: float) -> int:
    """The number of the first option that saves `nbytes`, or else of the last one."""
    enough = (n for n, option in enumerate(options, 1) if option.saved_bytes >= nbytes)
    return next(enough, len(options)) if nbytes > 0 else 0
