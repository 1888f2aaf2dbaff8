"""What is kept among the baselines: references that transformers cannot give, and drafts' acceptance."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from harness.accuracy.baselines import find_baseline, output_affecting_options
from harness.checks.degenerate import find_excess
from harness.checks.logprobs import NOISE_RANGE, LogprobComparator, clamp_noise, noise_range
from harness.checks.reference import compare_document
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.references import acceptance
from harness.references.acceptance import AcceptanceBaseline, AcceptanceFile
from harness.references.data import Reference

_CANDIDATES = "recorded"  # in a case's folder, laid out like a folder of baselines
_NOISE_GROWTH = 2  # a new reference may widen the tolerance by this factor


@dataclass(frozen=True)
class Change:
    """What `baseline accept` would do to one recorded reference."""

    description: str
    differs: bool  # from the reference that it replaces, by more than noise


def find(case: Case, baselines: Path, *, emulated: bool = False) -> Reference | None:
    """Return the case's recorded reference. The emulated device and real ones never share one."""
    path = find_baseline(_name(case, emulated), baselines)
    if path is None:
        return None
    reference = Reference.load(path)
    if reference.emulated != emulated:
        device = "the emulated" if reference.emulated else "a real"
        raise HarnessError(f"{path} was recorded on {device} device, and this run is not. Delete the file.")
    return reference.model_copy(update={"source": f"{path}, {reference.source}"})


def offer(
    case: Case, reference: Reference, case_folder: Path, *, emulated: bool = False, reroutes: bool = False
) -> None:
    """Leave a reference for `accept`, with what `changes` needs to judge it."""
    facts = {"emulated": emulated, "noise_range": noise_range(case), "reroutes": reroutes}
    reference.model_copy(update=facts).save(case_folder / _CANDIDATES / _name(case, emulated))


def find_acceptance(case: Case, baselines: Path, chip: str, *, recording: bool) -> AcceptanceFile:
    """Return the case's baseline of acceptance. One that is about to be replaced does not count."""
    name = acceptance.file_name(case, chip)
    return AcceptanceFile(name, None if recording else find_baseline(name, baselines), recording)


def offer_acceptance(baseline: AcceptanceBaseline, file: AcceptanceFile, case_folder: Path) -> None:
    baseline.save(case_folder / _CANDIDATES / file.name)


def changes(case_folder: Path, baselines: Path) -> list[Change]:
    """Compare what a case recorded with what `accept` would replace, and return one change for each."""
    found = []
    for name in _offered(case_folder):
        new = load(case_folder / _CANDIDATES / name)
        old = find_baseline(name, baselines)
        words, differs = "none -> a first reference", False
        if isinstance(new, AcceptanceBaseline):
            words, differs = _compare_acceptance(new, old)
        elif old:
            dtype = name.stem.split("-")[1]
            words, differs = _compare(new, old, new.noise_range or NOISE_RANGE[dtype])
        found.append(Change(f"{name}: {words}", differs))
    return found


def accept(case_folder: Path, baselines: Path) -> list[Path]:
    """Copy what a case recorded into a folder of baselines, and return the new files."""
    written = []
    for name in _offered(case_folder):
        load(case_folder / _CANDIDATES / name).save(baselines / name)
        written.append(baselines / name)
    return written


def files_in(folder: Path) -> list[Path]:
    """Return the references and the baselines of acceptance in a folder of baselines."""
    return sorted([*folder.rglob("logprobs-*.json"), *folder.rglob(f"{acceptance.PREFIX}-*.json")])


def load(file: Path) -> Reference | AcceptanceBaseline:
    return AcceptanceBaseline.load(file) if file.name.startswith(acceptance.PREFIX) else Reference.load(file)


def _compare_acceptance(new: AcceptanceBaseline, old_path: Path | None) -> tuple[str, bool]:
    shares = []
    for workload, counts in new.workloads.items():
        shares.append(f"{counts.accepted} of {counts.drafts} drafts on {workload}")
    if old_path is None:
        return f"none -> {', '.join(shares)}", False
    try:
        drops = list(new.drops(AcceptanceBaseline.load(old_path)))
    except HarnessError:
        return "the old baseline cannot be read, so the new one cannot be compared with it", True
    return "; ".join(drops) or f"no lower than before: {', '.join(shares)}", bool(drops)


def _compare(new: Reference, old_path: Path, limits: tuple[float, float]) -> tuple[str, bool]:
    try:
        old = Reference.load(old_path)
    except HarnessError:
        return "the old reference cannot be read, so the new one cannot be compared with it", True
    shared = min(len(new.tokens), len(old.tokens))
    if new.tokens[:shared] != old.tokens[:shared]:
        return "the tokenizer changed, so the new reference cannot be compared with the old one", True
    # The old noise sets the tolerance: a broken engine must not choose its own.
    oracle = LogprobComparator(clamp_noise(limits, old.noise), {}, new.reroutes)
    diff, _ = compare_document(oracle, new.logprobs, old.logprobs)
    if not diff.within_noise:
        return f"logprobs differ from the old reference by {diff}", True
    if excess := find_excess(new.samples, old.samples):
        return f"too many of the new answers are {excess}", True
    if clamp_noise(limits, new.noise) > _NOISE_GROWTH * oracle.noise:
        return f"noise rose from {old.noise:.2g} to {new.noise:.2g}, which would loosen every check", True
    lengths = f"{len(old.tokens)} -> {len(new.tokens)} tokens"
    return f"{lengths}; logprobs moved within noise, by {diff}", False


def _offered(case_folder: Path) -> list[Path]:
    folder = case_folder / _CANDIDATES
    return [file.relative_to(folder) for file in files_in(folder)]


def _name(case: Case, emulated: bool) -> Path:
    stem = f"logprobs-{case.dtype}"
    if altered := output_affecting_options(case):
        stem += f"-{zlib.crc32(json.dumps(altered, sort_keys=True).encode()):08x}"
    if emulated:
        stem += "-emulated"
    return Path(case.model_name, f"{stem}.json")
