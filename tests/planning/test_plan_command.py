import json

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
