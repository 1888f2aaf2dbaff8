import json
import shutil
from pathlib import Path

import pytest
import yaml

from harness.cli.main import main
from harness.documents import read_document
from harness.importer.writer import matrix_text
from harness.matrix.loading import read_matrix
from tests.importer.conftest import RELEASE

CASES = Path(__file__).with_name("cases")


def test_the_matrix_has_axes_says_shared_settings_once_and_plans_only_the_original_cases(cli, out):
    code, report = cli("import", CASES / "Lantern-9B.yaml", "--out", out)
    text = (out / "lantern_9b.yaml").read_text()
    assert code == 0
    assert [text.count(shared) for shared in ("HCCL_BUFFSIZE", "max-model-len", "example/Lantern")] == [
        1,
        1,
        1,
    ]
    _, plan = cli("plan", "--matrix", out, "--tier", "weekly", *RELEASE)
    assert [case["id"] for case in plan["cases"]] == [
        "lantern_9b_w8a8-tp2-acl_decode-nz2-draft-lantern_9b",
        "lantern_9b_w8a8-tp2-default-nz1-plain-lantern_9b",
        "lantern_9b_w8a8-tp2-eager-nz1-eager-lantern_9b",
        "lantern_9b_w8a8_aime25_gsm8k-tp2-default-nz1-default-lantern_9b",
    ]
    assert report["refused"] == []


def test_what_is_not_carried_over_is_reported_and_kept_in_the_file(out, capsys):
    main(["import", str(CASES), "--out", str(out)])
    printed, text = capsys.readouterr().out, (out / "lantern_9b.yaml").read_text()
    for note in (
        "benchmark unknown: the length of the prompts in 'photographs' is unknown",
        "benchmark unmeasured: its baseline is a placeholder",
        "benchmark maths: its score of 91 is of AISBench's prompts",
        "lm-eval has no equivalent of riddles_gen",
        "--max-num-seqs is given twice",
        "prompts has no counterpart",
        "no workflow schedules it",
    ):
        assert note in printed
        assert note in text.replace("\n#  ", "")
    assert "node 1 differs in gpu-memory-utilization" in printed
    assert "LD_LIBRARY_PATH depends on the host" in printed
    assert "task arc_easy: acc,none of 0 is a placeholder" in printed
    assert "Imported: 8 case(s) from 5 file(s)" in printed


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
        (["--kv-transfer-config", "{}"], {}, "a KV pool"),
        (["--seed", "1"], {"kv_pool": {"type": "x"}}, "a KV pool"),
        ([], {"service_mode": "epd"}, "disaggregated multimodal encoder"),
        ([], {"service_mode": "pd", "pd_server_cmds": [["m"]]}, "two commands"),
        ([], {"service_mode": "pd", "pd_server_cmds": [["m"], ["m"]]}, "no --kv-transfer-config"),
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
    assert (code, (out / "pebble_2b.yaml").read_text(), len(report["imported"])) == (1, "my edits", 4)
    assert "pebble_2b.yaml exists and differs" in json.dumps(report["refused"])


def test_files_of_one_name_both_survive(cli, tmp_path, out):
    for folder, file in (("nightly", "Pebble-2B.yaml"), ("weekly", "Pebble-2B-older.yaml")):
        (tmp_path / folder).mkdir()
        shutil.copy(CASES / file, tmp_path / folder / "Models.yaml")
    cli("import", tmp_path / "nightly", tmp_path / "weekly", "--out", out)
    for tier in ("nightly", "weekly"):
        assert len(cli("plan", "--matrix", out, "--tier", tier, "--release", "0.23.0")[1]["cases"]) == 1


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


def test_a_pair_has_its_layout_its_graphs_and_each_role_only_what_is_its_own(cli, out):
    cli("import", CASES / "Orchard-pair.yaml", "--out", out)
    matrix = yaml.safe_load((out / "orchard_pair.yaml").read_text())
    assert matrix["axes"]["parallel"] == "2p_dp2_tp2_pcp4_ep_d_dp16_tp2_ep"
    assert matrix["axes"]["graph"] == "p_eager_d_acl_decode"
    assert matrix["serve"]["kv-transfer-config"]["kv_connector_extra_config"] == {"use_ascend_direct": True}
    assert matrix["decode"] == {"serve": {"max-model-len": 132096}}
    assert (matrix["env"], matrix["socs"]) == ({"HCCL_BUFFSIZE": 1024}, ["a3"])


def test_a_proxy_is_kept_only_where_the_relay_cannot_do_its_work(cli, tmp_path, out):
    text = (CASES / "Orchard-pair.yaml").read_text()
    for name in ("layerwise", "usual"):
        (tmp_path / f"{name}.yaml").write_text(text.replace("groups:", f"proxy_script: {name}.py, groups:"))
        cli("import", tmp_path / f"{name}.yaml", "--out", out)
    assert read_matrix(out / "layerwise.yaml").layer.settings.proxy[0] == "{checkout}/layerwise.py"
    assert read_matrix(out / "usual.yaml").layer.settings.proxy is None

    recompute = """- '--additional-config={"recompute_scheduler_enable": true}'"""
    (tmp_path / "again.yaml").write_text(text.replace("- --max-model-len=132096", recompute))
    cli("import", tmp_path / "again.yaml", "--out", out)
    assert read_matrix(out / "again.yaml").layer.settings.proxy[0].endswith("proxy_server_example.py")


def test_what_files_share_goes_once_into_the_catalog_which_keeps_its_own_text(cli, out):
    out.mkdir()
    (out / "models.yaml").write_text(mine := "models:\n  # Ours.\n  mine: {source: a/b}\n")
    for _ in range(2):
        code, report = cli("import", *CASES.glob("Orchard*"), "--out", out)
        assert (code, report["catalog_lines"]) == (0, 6)
    added = "  orchard-moe:\n    source: example/Orchard-MoE\n    env:\n      HCCL_BUFFSIZE: 1024\n"
    assert (out / "models.yaml").read_text() == mine + added
    for matrix in out.glob("orchard*"):
        assert "HCCL_BUFFSIZE" not in matrix.read_text()


def test_a_model_that_a_catalog_has_already_is_not_replaced(cli, out):
    out.mkdir()
    (out / "models.yaml").write_text(mine := "models: {orchard-moe: {source: a/b}}\n")
    cli("import", *CASES.glob("Orchard*"), "--out", out)
    assert (out / "models.yaml").read_text() == mine
    assert read_matrix(out / "orchard_pair.yaml").axes["model"][0].parsed.source == "example/Orchard-MoE"
