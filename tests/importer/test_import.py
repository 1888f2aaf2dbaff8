import json
import shutil
from pathlib import Path

import pytest
import yaml

from harness.cli.main import main
from harness.documents import read_document
from harness.importer.writer import matrix_text
from tests.importer.conftest import RELEASE

CASES = Path(__file__).with_name("cases")


@pytest.fixture
def import_case(cli, tmp_path, out):
    """Imports a single-node file of one case, for the report."""

    def run(command, **keys):
        case = {"name": "one", "model": "example/m", "envs": {}, "server_cmd": command, **keys}
        (tmp_path / "one.yaml").write_text(json.dumps({"test_cases": [case]}))
        return cli("import", tmp_path / "one.yaml", "--out", out)[1]

    return run


def test_the_matrix_has_axes_says_shared_settings_once_and_plans_only_the_original_cases(cli, out):
    code, report = cli("import", CASES / "Lantern-9B.yaml", "--out", out)
    text = (out / "lantern_9b.yaml").read_text()
    assert code == 0
    assert [text.count(shared) for shared in ("HCCL_BUFFSIZE", "max-model-len", "example/Lantern")] == [
        1,
        1,
        1,
    ]
    for tier in ("pr", "weekly"):
        _, plan = cli("plan", "--matrix", out, "--tier", tier, *RELEASE)
        assert [case["id"] for case in plan["cases"]] == [
            "lantern_9b_w8a8-tp2-acl_decode-nz2-lantern_9b",
            "lantern_9b_w8a8-tp2-default-nz1-lantern_9b",
            "lantern_9b_w8a8-tp2-eager-nz1-lantern_9b",
        ]
    assert [(each["case"], each["reason"]) for each in report["refused"]] == [
        ("Lantern-9B-pictures", "a multimodal case (it sends images) is not supported")
    ]


def test_what_is_not_carried_over_is_reported_kept_in_the_file_and_never_a_gate(out, capsys):
    main(["import", str(CASES), "--out", str(out)])
    printed, text = capsys.readouterr().out, (out / "lantern_9b.yaml").read_text()
    for note in (
        "benchmark speed: throughput is not measured",
        "benchmark unmeasured: baseline 1 is a placeholder",
        "benchmark maths: baseline 91 was measured with AISBench's prompts",
        "no lm-eval equivalent",
        "--max-num-seqs is given twice",
        "prompts has no counterpart",
    ):
        assert note in printed
        assert note in text.replace("\n#  ", "")
    assert "tasks" not in yaml.safe_load(text)["models"]["lantern-9b-w8a8"]
    assert "node 1 differs in gpu-memory-utilization" in printed
    assert "task arc_easy: acc,none of 0 is a placeholder" in printed
    assert "Imported: 6 case(s) from 4 file(s)" in printed


def test_an_lm_eval_score_gates_with_the_prompts_that_it_was_measured_with(cli, out):
    cli("import", CASES, "--out", out)
    newer, older = (
        yaml.safe_load((out / name).read_text())["models"]["pebble-2b"]["tasks"]
        for name in ("pebble_2b.yaml", "pebble_2b_older.yaml")
    )
    asked = {
        "num_fewshot": 5,
        "apply_chat_template": True,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert newer[0].pop("published")["scores"] == {"exact_match,strict-match": 0.5}
    assert newer == [{"name": "gsm8k", **asked}, {"name": "arc_easy", **asked, "required": False}]
    assert (older[0]["limit"], "apply_chat_template" in older[0]) == (500, False)


def test_dead_settings_are_kept_for_lint(cli, out):
    cli("import", CASES / "Lantern-9B.yaml", "--out", out)
    code, lint = cli("lint", out, *RELEASE)
    assert code == 1
    assert "VLLM_ASCEND_ENABLE_PREFETCH_MLP" in [finding["key"] for finding in lint["findings"]]


@pytest.mark.parametrize(
    ("command", "keys", "reason"),
    [
        (["--kv-transfer-config", "{}"], {}, "disaggregated prefill"),
        (["--seed", "1"], {"kv_pool": {"type": "x"}}, "a KV pool"),
        ([], {"service_mode": "epd"}, "disaggregated multimodal encoder"),
        (["-pcp", "2"], {}, "prefill context parallelism"),
        (["-tp", "$TP"], {}, "whole number"),
        (["-cc", '{"cudagraph_mode": "NONE"}'], {}, "no value of the graph axis"),
        (["--additional-config", '{"a": '], {}, "not valid JSON"),
        (["--additional-config", '{"a": null}'], {}, "'a' has no value"),
        (["--enable-sleep-mode"], {"envs": {"VLLM_ASCEND_ENABLE_NZ": 1}}, "sleep mode with NZ on"),
        (["--mode", "off"], {}, "a switch without its value"),
        (["stray"], {}, "belongs to no option"),
        (["-tp", "4096"], {}, "the limit is 1,024"),
    ],
)
def test_a_case_that_no_matrix_can_express_is_refused_by_name(import_case, out, command, keys, reason):
    report = import_case(command, **keys)
    assert reason in report["refused"][0]["reason"]
    assert (report["imported"], out.exists()) == ([], False)


def test_sleep_and_ge_become_axes_and_a_secret_is_not_copied(import_case, out):
    ge = '{"torchair_graph_config": {"enabled": true}}'
    report = import_case(["--enable-sleep-mode", "--additional-config", ge, "--api-key", "hunter22"])
    assert report["imported"][0]["cases"] == [{"name": "one", "id": "m-tp1-ge-sleep1-nz0-one"}]
    assert "api-key is left out" in json.dumps(report)
    assert "hunter22" not in json.dumps(report) + (out / "one.yaml").read_text()


def test_text_from_the_file_cannot_leave_its_comment(import_case, out):
    import_case(["--seed", "1"], benchmarks={"x\nsocs: 310p\n#": {"case_type": "performance"}})
    assert "socs" not in yaml.safe_load((out / "one.yaml").read_text())


def test_an_edited_matrix_is_never_overwritten(cli, out):
    assert [cli("import", CASES / "Pebble-2B.yaml", "--out", out)[0] for _ in range(2)] == [0, 0]
    (out / "pebble_2b.yaml").write_text("my edits")
    code, report = cli("import", CASES, "--out", out)
    assert (code, (out / "pebble_2b.yaml").read_text(), len(report["imported"])) == (1, "my edits", 3)
    assert "pebble_2b.yaml exists and differs" in json.dumps(report["refused"])


def test_files_of_one_name_both_survive(cli, tmp_path, out):
    for folder, file in (("nightly", "Pebble-2B.yaml"), ("weekly", "Pebble-2B-older.yaml")):
        (tmp_path / folder).mkdir()
        shutil.copy(CASES / file, tmp_path / folder / "Models.yaml")
    cli("import", tmp_path / "nightly", tmp_path / "weekly", "--out", out)
    assert len(cli("plan", "--matrix", out, *RELEASE)[1]["cases"]) == 2


def test_a_broken_file_is_named_with_its_line_and_the_rest_is_imported(cli, tmp_path, out):
    (tmp_path / "broken.yaml").write_text("test_cases:\n  - name: a\n    envs: {}\n")
    code, report = cli("import", tmp_path / "broken.yaml", CASES / "Pebble-2B.yaml", "--out", out)
    assert (code, len(report["imported"])) == (1, 1)
    assert report["refused"][0]["reason"].endswith("broken.yaml:2: 'model' is required.")


def test_a_file_saved_on_windows_gives_the_same_matrix(cli, tmp_path, out):
    saved = tmp_path / "Orchard-two-nodes.yaml"
    saved.write_bytes(b"\xef\xbb\xbf" + (CASES / saved.name).read_bytes().replace(b"\n", b"\r\n"))
    assert [cli("import", file, "--out", out)[0] for file in (CASES / saved.name, saved)] == [0, 0]


@pytest.mark.parametrize("text", ["::", ":4096:8", "?a", "a:?", "http://a/b"])
def test_text_that_looks_like_yaml_survives_inside_brackets(tmp_path, text):
    matrix = {"axes": {}, "serve": {"words": [text, text], "config": {text: text}}}
    (tmp_path / "m.yaml").write_text(matrix_text(matrix, "source", []))
    assert read_document(tmp_path / "m.yaml").data == matrix
