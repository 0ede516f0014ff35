"""Add mends until the outputs are right, drop what is not needed, and confirm with new inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits_of_any
from opdiff.devices.children import DeviceFailed
from opdiff.pipeline.fixing.candidates import Mends, Part
from opdiff.pipeline.fixing.exercises import new_exercises
from opdiff.pipeline.fixing.proposals import Proposal, Proposer
from opdiff.pipeline.fixing.trials import Exercise, OutOfBuilds, Score, Trials
from opdiff.pipeline.on_device.subject import reference_outputs
from opdiff.remedies.equivalents.likeness import is_alike
from opdiff.remedies.fewest import fewest

_ROUNDS = 3  # each takes in the new inputs that the last one failed on
_GRAPHS = ("rescaled", "rewritten")
_SHORTENED: tuple[Part, ...] = ("passes_off", "keep_unquantised", "keep_float32", "rescaled")


class Mended(NamedTuple):
    mends: Mends
    score: Score  # over all the inputs
    new_samples: int
    faults_left: Sequence[str]  # nodes whose kernels are wrong, though no output shows it


class MendSearch:
    def __init__(self, trials: Trials, held_back: Sequence[Exercise], can_vary: bool) -> None:
        """Without `can_vary`, the device reads other data than the inputs, so none can be made."""
        self._trials, self._held_back, self._can_vary = trials, list(held_back), can_vary
        self._has_met_faults = False  # else rounding is all there is, and the outputs tell of that
        # A result that only just passes fails on other inputs, so half of what is wrong is the aim.
        self._aim = trials.standard.allowed.error / 2
        self._has_failed_new = False

    def mended(self) -> Mended | str:
        """The mends, or why there are none."""
        trials, mends = self._trials, Mends()
        with suppress(OutOfBuilds):
            for round_ in range(_ROUNDS):
                trials.bench.spare, proposer = 1, Proposer(trials)  # one is for the confirmation
                mends = self._widened(mends, proposer)
                if not round_:
                    first = trials.blamed(Mends())
                    self._has_met_faults = not all(proposer.is_explained(x, mends) for x in first)
                mends = self._grown(mends, proposer)
                if not self._is_right(mends, trials.score(mends), trials.exercises):
                    return Message("fix.nothing_left")
                # In the end, a long list that is right is better than none.
                short = self._shortened(mends) if round_ < _ROUNDS - 1 else mends
                faults = self._faults(short)
                trials.bench.spare = 0
                if not self._is_equivalent(short, new := self._new(round_)):
                    return Message("fix.not_equivalent")
                exercises = [*trials.exercises, *new]
                score = trials.measured(short, exercises)
                trials.note(Message("fix.confirming", count=len(new)), score)
                if self._is_right(short, score, exercises):
                    return Mended(short, score, len(new), faults)
                trials.exercises, self._has_failed_new = exercises, True
                self._learn(score)
                trials.workshop.fit(exercises[score.worst].inputs)
                mends = mends.having("rescaled", ())  # they were made for smaller values
            return Message("fix.new_inputs_fail")
        return Message("fix.out_of_builds", count=trials.bench.most_builds)

    def _widened(self, mends: Mends, proposer: Proposer) -> Mends:
        """Keep the costliest nodes in float32, more in each build, until there is a margin."""
        trials, best, more = self._trials, self._trials.score(mends), mends
        if best.is_right and not mends.keep_float32:
            return mends
        with suppress(OutOfBuilds):
            while not self._has_margin(best):
                # The first of a list are the first to be dropped.
                nodes = (*proposer.costliest(more, self._aim), *more.keep_float32)
                if len(set(nodes)) == len(more.keep_float32):
                    break
                self._learn(score := trials.score(more := more.having("keep_float32", nodes)))
                is_better = (score.error or math.inf) < thresholds.BETTER * (best.error or 0)
                if score.is_right or (is_better and not best.is_right):
                    mends, best = more, score
        return mends

    def _grown(self, mends: Mends, proposer: Proposer) -> Mends:
        """Take each mend that clears a culprit, so that a fault which it hid comes to light."""
        trials, tried = self._trials, set[tuple[object, ...]]()
        while True:
            is_right = trials.score(mends).is_right
            if is_right and any(mends) and not self._faults(mends):
                return mends
            blamed = trials.blamed(mends)
            self._has_met_faults |= not all(each.is_rounding for each in blamed)
            for proposal in proposer.proposals(mends, blamed, is_right):
                more = mends.adding(proposal.part, proposal.items)
                key = (*proposal[:2], *(tuple(each.nodes) for each in proposal.culprits))
                if more != mends and (key not in tried or proposal.part not in _GRAPHS):
                    tried.add(key)
                    if self._helps(mends, more, proposal):
                        mends = self._widened(more, proposer)
                        break
            else:
                return mends

    def _has_margin(self, score: Score) -> bool:
        return score.is_right and (score.error or 0) <= self._aim

    def _learn(self, score: Score) -> None:
        """An output can be wrong in one part while its whole error is small. Then aim lower."""
        if self._has_failed_new and score.error and not score.is_right:
            self._aim = min(self._aim, score.error / 2)

    def _helps(self, before: Mends, after: Mends, proposal: Proposal) -> bool:
        trials = self._trials
        if (old := trials.score(before)).is_right and not proposal.culprits:
            return False
        try:
            new = trials.score(after)
            if new.error is None or old.error is None or old.is_right != new.is_right:
                return new.is_right
            # A diagnosis costs builds. An option must first lower the error, and a graph change it.
            is_graph = proposal.part in _GRAPHS
            is_idle = (
                new.error == old.error if is_graph else new.error > thresholds.BETTER * old.error
            )
            is_idle = is_idle and old.error < 1 and not new.is_right
            if not proposal.culprits or is_idle:
                return False
            left = trials.blamed(after)
        except DeviceFailed as error:
            if isinstance(error, OutOfBuilds) and not old.is_right:
                raise
            return False
        cleared = {(x, each.is_rounding) for each in proposal.culprits for x in each.nodes}
        if any((x, each.is_rounding) in cleared for each in left for x in each.nodes):
            return False
        return new.is_right or bool(left) or thresholds.CLEARLY * new.error < old.error

    def _faults(self, mends: Mends) -> list[str]:
        """The nodes whose kernels are known to be still wrong."""
        with suppress(DeviceFailed):
            blamed = self._trials.blamed(mends) if self._has_met_faults else ()
            return [name for each in blamed if not each.is_rounding for name in each.nodes]
        return []

    def _shortened(self, mends: Mends) -> Mends:
        """Without what is not needed. If the outputs have a margin, they keep it."""
        trials = self._trials
        if not (last := trials.score(mends)).is_right:
            return mends
        faults, needs_margin = set(self._faults(mends)), self._has_margin(last)

        def is_enough(candidate: Mends, is_diagnosed: bool = False) -> bool:
            nonlocal last
            if needs_margin and not self._has_margin(last):
                return False  # the aim fell, so a shorter list could pass only by luck
            if self._has_failed_new and not any(candidate):
                return False  # an earlier round has shown that
            with suppress(DeviceFailed):
                self._learn(score := trials.score(candidate))
                if score.is_right and self._has_margin(score) >= needs_margin:
                    last, blamed = score, trials.blamed(candidate) if is_diagnosed else ()
                    return all(x.is_rounding or faults.issuperset(x.nodes) for x in blamed)
            return False

        short = _fewest_of(mends, is_enough)
        if faults.issuperset(self._faults(short)):
            return short
        # A fault came back that these outputs do not show, so each trial needs a diagnosis.
        return _fewest_of(mends, partial(is_enough, is_diagnosed=True))

    def _new(self, round_: int) -> list[Exercise]:
        trials, held_back, self._held_back = self._trials, self._held_back, []
        made = new_exercises(trials.workshop.original, trials.exercises[0], round_)
        return [*held_back, *(made if self._can_vary else ())]

    def _is_equivalent(self, mends: Mends, exercises: Sequence[Exercise]) -> bool:
        """Whether the changed model equals the user's on the reference."""
        workshop = self._trials.workshop
        for inputs, expected in exercises if workshop.graphs(mends) else ():
            ours = reference_outputs(workshop.subject(mends).model, inputs)
            if not all(is_alike(ours[name], x) for name, x in expected.items()):
                return False
        return True

    def _is_right(self, mends: Mends, score: Score, exercises: Sequence[Exercise]) -> bool:
        """Only a diagnosis can tell that a few ties made the difference."""
        trials = self._trials
        kinds = traits_of_any(node.op_type for node in trials.workshop.original.model.nodes)
        if score.is_right or score.error is None or not kinds & Trait.CHOOSES:
            return score.is_right
        for number in score.wrong:
            result = trials.diagnosis(mends, exercises[number].inputs)
            if not (result.verdict == "agree" and result.device and result.device.wrong_outputs):
                return False
        return True


def _fewest_of(mends: Mends, is_enough: Callable[[Mends], bool]) -> Mends:
    def holds(rest: Mends, part: Part, items: Sequence[str]) -> bool:
        return is_enough(rest.having(part, items))

    for part in _SHORTENED:
        if items := getattr(mends, part):
            rest = mends.having(part, ())
            needed = () if is_enough(rest) else fewest(items, partial(holds, rest, part))
            mends = rest.having(part, needed)
    return mends
