"""Decides whether what a `--record` run measured may become baselines, and writes them."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.accuracy.baselines import Baseline, Metric, find_baseline, read_baseline
from harness.accuracy.score import Score
from harness.errors import HarnessError
from harness.references import recorded
from harness.results.record import Run, case_folder
from harness.results.verdict import require_fit_for_baseline
from harness.speed.accept import speed_changes
from harness.speed.baselines import SpeedBaseline, read_speed_baseline


@dataclass(frozen=True)
class _Candidate:
    """A baseline that one case recorded."""

    case: str
    baseline: Baseline
    scores: list[Score]

    @property
    def drop(self) -> float:
        return self.scores[0].drop


@dataclass
class Proposal:
    """All that `baseline accept` would write, compared with what it would replace."""

    folder: Path  # of baselines
    baselines: list[Baseline | SpeedBaseline] = field(default_factory=list)
    reference_cases: list[Path] = field(default_factory=list)  # folders of cases that recorded a reference
    lines: list[str] = field(default_factory=list)  # old against new, to show
    needs_consent: list[str] = field(default_factory=list)  # what gets lower, or differs

    def write(self, *, allow_lower: bool) -> list[Path]:
        """Write every file and return their paths, or raise HarnessError before writing any."""
        if self.needs_consent and not allow_lower:
            raise HarnessError(
                f"nothing was written, because this would {' and '.join(self.needs_consent)}. "
                "If that is meant, add --allow-lower."
            )
        written = []
        try:
            for baseline in self.baselines:
                path = self.folder / baseline.key.path
                baseline.save(path)
                written.append(path)
            for case in self.reference_cases:
                written += recorded.accept(case, self.folder)
        except OSError as error:
            raise HarnessError(f"cannot write into {self.folder}: {error.strerror}.") from None
        return list(dict.fromkeys(written))


def propose(run: Run, run_folder: Path, baselines: Path) -> Proposal:
    """Return what the run would change in a folder of baselines, or raise HarnessError if it is not fit."""
    require_fit_for_baseline(run)
    proposal = Proposal(baselines)
    for candidate in _candidates(run, run_folder):
        candidate.baseline.require_can_fall(candidate.drop)
        _add_baseline(proposal, candidate)
    # Where cases share a reference, the one with the fewest cards is written last and so is kept.
    for case in sorted(run.cases, key=lambda case: (len(case.cards), case.id), reverse=True):
        folder = case_folder(run_folder, case.id)
        for change in recorded.changes(folder, baselines):
            proposal.reference_cases.append(folder)
            proposal.lines.append(f"{change.description} (from {case.id})")
            if change.differs:
                proposal.needs_consent.append(f"replace the reference of {case.id} with one that differs")
    for case in run.cases:
        files = {result.recorded for check in case.checks for result in check.speed}
        for file in sorted(filter(None, files)):
            _add_speed(proposal, read_speed_baseline(case_folder(run_folder, case.id) / file))
    if not proposal.baselines and not proposal.reference_cases:
        raise HarnessError(
            "the run recorded nothing: no model in it has a task, and no case a benchmark. "
            "Add `tasks:` to the model, or `benchmarks:`."
        )
    return proposal


def _add_speed(proposal: Proposal, new: SpeedBaseline) -> None:
    proposal.baselines.append(new)
    proposal.lines.append(f"{new.key.case}, {new.key.kind}, {new.key.chip}")
    for result, is_worse in speed_changes(new, proposal.folder):
        proposal.lines.append(f"  {result}")
        if is_worse:
            proposal.needs_consent.append(f"worsen {result.metric} in {new.key.case}'s {result.workload}")


def _candidates(run: Run, run_folder: Path) -> list[_Candidate]:
    """Return one for each key, from the case with the fewest cards. The other cases must agree with it."""
    chosen: dict[Path, _Candidate] = {}
    for case in sorted(run.cases, key=lambda case: (len(case.cards), case.id)):
        scores_by_file: dict[str, list[Score]] = {}
        for check in case.checks:
            for score in check.scores:
                if score.recorded:
                    scores_by_file.setdefault(score.recorded, []).append(score)
        for file, scores in sorted(scores_by_file.items()):
            baseline = read_baseline(case_folder(run_folder, case.id) / file)
            first = chosen.setdefault(baseline.key.path, _Candidate(case.id, baseline, scores))
            if not _agree(first.baseline, baseline, first.drop):
                raise HarnessError(
                    f"{first.case} and {case.id} would share a baseline, but disagree on "
                    f"{baseline.key.task}. Find out which is right, and record that one with --case."
                )
    return list(chosen.values())


def _agree(one: Baseline, other: Baseline, drop: float) -> bool:
    if not _same_prompts(one, other):
        return False
    for name, metric in one.metrics.items():
        twin = other.metrics.get(name)
        if twin and _pair_up(metric, twin) and (_fails(metric, twin, drop) or _fails(twin, metric, drop)):
            return False
    return True


def _same_prompts(one: Baseline, other: Baseline) -> bool:
    return (one.prompts, one.tokenizer) == (other.prompts, other.tokenizer)


def _pair_up(one: Metric, other: Metric) -> bool:
    return bool(one.items) and one.scored.keys() == other.scored.keys()


def _fails(baseline: Metric, metric: Metric, drop: float) -> bool:
    outcomes = [item or 0.0 for item in metric.items or []]
    return not baseline.gate(drop).run(outcomes).passed


def _add_baseline(proposal: Proposal, candidate: _Candidate) -> None:
    new, key = candidate.baseline, candidate.baseline.key
    proposal.baselines.append(new)
    proposal.lines.append(f"{key.model}, {key.task}, {key.precision}, {key.chip} (from {candidate.case})")
    before: dict[str, Metric] = {}
    comparable, source = False, " (published)"
    if file := find_baseline(key.path, proposal.folder):
        old = read_baseline(file)
        before, comparable, source = old.metrics, _same_prompts(old, new), ""
        if not comparable:
            proposal.lines.append("  the prompts or the tokenizer changed")
    else:
        for score in candidate.scores:
            if score.baseline is not None:
                before[score.metric] = Metric(score=score.baseline)

    for name, metric in new.metrics.items():
        if name not in before:
            proposal.lines.append(f"  {name}: none -> {metric.score:.4f}")
            continue
        line = f"  {name}: {before[name].score:.4f}{source} -> {metric.score:.4f}"
        if comparable and _pair_up(before[name], metric):
            pairs = list(zip(before[name].scored.values(), metric.scored.values(), strict=True))
            lost = sum(now < then for then, now in pairs)
            gained = sum(now > then for then, now in pairs)
            line += f" ({lost} lost, {gained} gained)"
        proposal.lines.append(line)
        gain = metric.score - before[name].score
        if not metric.higher_is_better:
            gain = -gain
        if gain < 0:
            proposal.needs_consent.append(f"lower {key.model}'s {key.task} {name}")
