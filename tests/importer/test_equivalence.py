"""An imported case plans the launch that its original describes."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.importer.meaning import differences, meaning, upstream_launches

CASES = Path(__file__).with_name("cases")


def planned_cases(cli, report, out, release):
    """The plan of each imported case, by ID, from the first of its own tiers and chips."""
    places = defaultdict(list)
    for imported in report["imported"]:
        places[imported["tiers"][0], (imported["socs"] or ["a3"])[0]].append(imported)
    planned = {}
    for (tier, soc), files in places.items():
        target = [*(f"--matrix={each['matrix']}" for each in files), "--soc", soc, "--release", release]
        _, plan = cli("plan", *target, "--tier", tier)
        planned |= {case["id"]: case for case in plan["cases"]}
        assert [gone for gone in plan["left_out"] if "the same launch and checks" not in gone["reason"]] == []
        if plan["left_out"]:  # upstream has copies of some files
            ids = {case["id"] for each in files for case in each["cases"]} - planned.keys()
            _, plan = cli("plan", *target, *(f"--case={case_id}" for case_id in ids))
            planned |= {case["id"]: case for case in plan["cases"]}
    return planned


def compare(cli, report, out, release="0.23.0"):
    """For each imported case, how the first launch of each role differs from the original."""
    planned = planned_cases(cli, report, out, release)
    found = {}
    for imported in report["imported"]:
        file = Path(imported["file"])
        refused = [each["case"] for each in report["refused"] if each["file"] == imported["file"]]
        originals = [launches for launches in upstream_launches(file) if launches[0] not in refused]
        for case, (name, roles) in zip(imported["cases"], originals, strict=True):
            assert case["name"] == name
            found[file.name, name] = {}
            servers = planned[case["id"]]["servers"]
            for role, original in roles.items():
                ours = next(server for label, server in servers.items() if label.startswith(role))
                found[file.name, name] |= differences(meaning(*original), meaning(ours["argv"], ours["env"]))
    return found


def test_every_kind_of_file_plans_its_original_launches(cli, out):
    _, report = cli("import", CASES, "--out", out)
    found = compare(cli, report, out)
    assert list(found.values()) == [{}] * 8


@pytest.mark.parametrize(
    ("written", "edited", "setting"),
    [
        ("HCCL_BUFFSIZE: 512", "HCCL_BUFFSIZE: 256", "HCCL_BUFFSIZE"),
        ("  enable-prefix-caching: false\n", "", "enable-prefix-caching"),
        ('dynamic_eplb: "true"', "dynamic_eplb: true", "additional-config.eplb_config.dynamic_eplb"),
        ("\nserve:\n", "\nserve:\n  seed: 1\n", "seed"),
    ],
)
def test_the_comparison_sees_a_changed_lost_or_added_setting(cli, out, written, edited, setting):
    _, report = cli("import", CASES / "Lantern-9B.yaml", "--out", out)
    matrix = out / "lantern_9b.yaml"
    matrix.write_text(matrix.read_text().replace(written, edited))
    assert list(compare(cli, report, out)["Lantern-9B.yaml", "Lantern-9B-draft"]) == [setting]


def test_the_comparison_sees_a_setting_given_to_the_wrong_role(cli, out):
    _, report = cli("import", CASES / "Orchard-pair.yaml", "--out", out)
    matrix = out / "orchard_pair.yaml"
    other_role = {"prefill:": "decode:", "decode:": "prefill:"}
    matrix.write_text("\n".join(other_role.get(line, line) for line in matrix.read_text().splitlines()))
    (changed,) = compare(cli, report, out).values()
    assert set(changed) == {"max-model-len", "VLLM_RPC_TIMEOUT"}


# What a file must hold to be refused for each reason.
SIGNS = {
    "multimodal encoder": "epd_server_cmds",
    "KV pool": "AscendStoreConnector",
    "reward model": "vllm-rm",
    "speech recognition": "vllm-asr",
    "a server of its own": "--data-parallel-start-rank",
}


def import_and_fix(cli, folders, release, out):
    """Imports and fixes upstream's files, holds the result to them, and returns the import's report."""
    code, report = cli("import", *folders, "--out", out)
    imported = sum(len(each["cases"]) for each in report["imported"])
    assert code == 0
    assert imported >= 0.95 * (imported + len(report["refused"]))
    files = {file for folder in folders for file in folder.rglob("*.yaml")}
    assert {Path(each["file"]) for each in report["imported"] + report["refused"]} == files
    for refused in report["refused"]:
        (sign,) = (sign for reason, sign in SIGNS.items() if reason in refused["reason"])
        assert sign in Path(refused["file"]).read_text()
    assert {case: changed for case, changed in compare(cli, report, out, release).items() if changed} == {}

    _, lint = cli("lint", "--fix", out, "--release", release)
    assert lint["findings"] == []
    messages = " ".join(change["message"] for change in lint["fixed"])
    fixed = re.findall(r"(?:Removed|Moved|to) ([\w.-]*\w)", messages)
    for changed in compare(cli, report, out, release).values():
        for name in changed:
            assert name.replace("additional-config", "additional_config").startswith(tuple(fixed))
    return report


def test_the_samples_plan_their_original_launches_but_for_what_lint_fixed(cli, out, samples):
    import_and_fix(cli, [samples / "vllm-ascend"], "0.26.0rc1", out)
