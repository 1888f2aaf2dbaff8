import json

import pytest

from harness.cli.main import main

MATRIX = """
backend: ascend
axes: {model: qwen3-8b, parallel: [tp2, tp2_ep], graph: acl_decode}
serve: {max-model-len: 4096}
env: {HF_TOKEN: hf_abcdefghijkl}
"""


def test_plan_shows_each_launch_and_why_not_the_rest(tmp_path, capsys):
    (matrix := tmp_path / "m.yaml").write_text(MATRIX)

    assert main(["plan", "--matrix", str(matrix), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    (case,) = plan["cases"]
    assert (case["id"], case["cards"], case["expect"]) == ("qwen3_8b-tp2-acl_decode", 2, "pass")
    assert "--max-model-len 4096" in " ".join(case["argv"])
    assert case["env"]["HF_TOKEN"] == "***"
    assert [(gone["count"], gone["reason"]) for gone in plan["left_out"]] == [
        (1, "EP needs a mixture-of-experts model")
    ]

    assert main(["plan", "--matrix", str(matrix)]) == 0
    table = capsys.readouterr().out
    assert "(assumed)" in table
    assert "card-hours" in table


def test_an_error_leaves_standard_output_empty(tmp_path, capsys):
    assert main(["plan", "--matrix", str(tmp_path / "none.yaml"), "--json"]) == 2
    output = capsys.readouterr()
    assert (output.out, "no such matrix file" in output.err) == ("", True)


def test_plan_explains_hashed_names_and_lets_no_text_command_a_terminal(tmp_path, capsys):
    (matrix := tmp_path / "m.yaml").write_text(
        """
backend: ascend
models: {我的模型: {source: org/mine}}
axes: {model: 我的模型, parallel: [tp1, tp2]}
exclude: {parallel: tp2, why: "\\e[2Jslow\\n::set-output name=a::b"}
""",
        encoding="utf-8",
    )
    assert main(["plan", "--matrix", str(matrix)]) == 0
    table = capsys.readouterr().out
    assert "is 我的模型." in table and "slow" in table
    assert "\x1b" not in table and "\n::" not in table


@pytest.fixture
def plan_of(tmp_path, capsys):
    def plan(text, *words):
        (tmp_path / "m.yaml").write_text(f"backend: ascend\ncover: all\n{text}")
        code = main(["plan", "--matrix", str(tmp_path), "--release", "0.23.0", *words])
        output = capsys.readouterr()
        return output.err if code else output.out

    return plan


@pytest.mark.parametrize(
    ("words", "layouts"),
    [
        (["-m", "multicard"], ["tp2", "tp2_ep"]),
        (["-m", "case(cards=1)"], ["tp1"]),
        (["-k", "deepseek_tp and not deepseek_ep"], ["tp2"]),
        (["-k", "test_label and TP1"], ["tp1"]),
        (["-k", "not tp2_ep", "-m", "multicard"], ["tp2"]),
    ],
)
def test_k_and_m_select_as_in_pytest(plan_of, words, layouts):
    plan = plan_of("axes: {model: deepseek-v2-lite, parallel: [tp1, tp2, tp2_ep]}", "--json", *words)
    assert [case["axes"]["parallel"] for case in json.loads(plan)["cases"]] == layouts


def test_an_empty_or_broken_selection_is_an_error(plan_of):
    assert "Nothing was selected from the 1 cases" in plan_of("axes: {model: qwen3-8b}", "-k", "deepseek")
    assert "not an expression that pytest reads" in plan_of("axes: {model: qwen3-8b}", "-m", "a and")


def test_a_case_that_lint_would_stop_is_marked(plan_of):
    matrix = "axes: {model: qwen3-8b, mine: {new: {}, old: {env: {VLLM_USE_V1: 1}}}}"
    new, old = json.loads(plan_of(matrix, "--json"))["cases"]
    assert new["findings"] == []
    assert "m.yaml:3: vllm-ascend 0.23.0 does not read VLLM_USE_V1" in old["findings"][0]
    assert "m.yaml\n  lint stops it: VLLM_USE_V1\n" in plan_of(matrix)


def test_estimates_grow_with_the_model_and_with_its_work(plan_of):
    models = """
axes: {model: [a, b, c, d, e, f], parallel: tp32}
models:
  a: {source: org/Lantern-0.6B}
  b: {source: org/Lantern-235B-A22B-w4a8}
  c: {source: org/Lantern-235B-A22B}
  d: {source: org/Lantern-0.6B, weights_gib: 600}
  e: {like: d, tasks: gsm8k}
  f: {like: e, benchmarks: {name: long, input: 3500, output: 1500, concurrency: 16}}
"""
    seconds = [case["seconds"] for case in json.loads(plan_of(models, "--json"))["cases"]]
    assert seconds == sorted(set(seconds))
    assert len(seconds) == 6


def test_a_pair_shows_each_server_and_a_dead_setting_of_its_prefiller(plan_of):
    matrix = "axes: {model: qwen3-8b, parallel: p_tp2_d_tp1}\nprefill: {env: {VLLM_USE_V1: 1}}"
    (case,) = json.loads(plan_of(matrix, "--json"))["cases"]
    assert {name: "VLLM_USE_V1" in server["env"] for name, server in case["servers"].items()} == {
        "prefill": True,
        "decode": False,
    }
    assert len(case["findings"]) == 1


def test_cases_that_differ_only_in_their_benchmarks_both_run(plan_of, tmp_path):
    axes = "axes: {model: qwen3-8b}\n"
    benchmarks = "benchmarks: {name: long, input: 9, output: 9, concurrency: 1}"
    (tmp_path / "other.yaml").write_text(f"backend: ascend\nname: timed\n{axes}{benchmarks}")
    assert len(json.loads(plan_of(axes, "--json"))["cases"]) == 2
