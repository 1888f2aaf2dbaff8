"""What an upstream file gates, and when, comes along."""

import json

import pytest
from PIL import Image

from harness.accuracy.lm_eval_proxy import LmEvalProxy, running_lm_eval
from harness.cli.main import main
from harness.matrix.loading import read_matrix

SPEED = {"case_type": "performance", "dataset_path": "a/text-in1000", "max_out_len": 100, "batch_size": 8}
AIME = {"case_type": "accuracy", "dataset_conf": "aime2025/aime2025_gen_0_shot", "max_out_len": 32768}


@pytest.fixture
def gate(import_case, out):
    """Imports a case with one benchmark, for its matrix and its notes."""

    def run(benchmark, name="one", context=32768):
        report = import_case(["--max-model-len", str(context)], benchmarks={name: benchmark})
        return read_matrix(out / "one.yaml"), " ".join(report["imported"][0]["notes"])

    return run


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"baseline": 812.5, "threshold": 0.97, "request_rate": 0}, {"published": 812.5}),
        (
            {"baseline": 1.23, "num_prompts": 3, "request_rate": 2.5},
            {"published": 1.23, "requests": 3, "rate": 2.5},
        ),
        ({"baseline": 1}, {}),
        ({"baseline": 0}, {}),
        ({"baseline": 900, "threshold": 5}, {}),
        ({"input_throughput_baseline": 27000}, {"published": 2700}),
        ({"dataset_path": "a/GSM8K_prefix90_in1000_bs100_qwen"}, {"input": 100, "prefix": 900}),
        ({"dataset_path": "a/GSM8K-in1000-prefix100"}, {"input": 1, "prefix": 999}),
        ({"dataset_path": "/data/Model_input_3500_lines_128/"}, {"input": 3500}),
        ({"dataset_path": "a/GSM8K-in32k-bs4"}, {"input": 32668}),
    ],
)
def test_a_speed_benchmark_keeps_its_load_and_only_a_real_baseline(gate, written, expected):
    matrix, _ = gate(SPEED | written)
    (benchmark,) = matrix.layer.settings.benchmarks
    usual = {"name": "one", "input": 1000, "output": 100, "concurrency": 8}
    assert benchmark.model_dump(exclude_defaults=True) == usual | expected


def test_a_warm_up_is_no_benchmark(gate):
    assert gate(SPEED | {"baseline": 1}, "perf_warmup")[0].layer.settings.benchmarks is None


def test_cases_keep_their_own_benchmarks_where_most_agree(cli, tmp_path, out):
    cases = []
    for seed, name in enumerate("aab"):
        cases.append(
            {"name": str(seed), "model": "m", "server_cmd": [f"--seed={seed}"], "benchmarks": {name: SPEED}}
        )
    (tmp_path / "three.yaml").write_text(json.dumps({"test_cases": cases}))
    cli("import", tmp_path / "three.yaml", "--out", out)
    matrix = read_matrix(out / "three.yaml")
    assert matrix.layer.settings.benchmarks is None
    values = matrix.axes["variant"]
    assert [value.layers[0].settings.benchmarks[0].name for value in values] == ["a", "a", "b"]


def test_an_accuracy_benchmark_becomes_a_task_that_can_score_and_can_see_its_drop(gate):
    matrix, notes = gate(AIME | {"baseline": 90, "threshold": 10, "top_p": 0.95, "thinking": "true"})
    (task,) = matrix.axes["model"][0].parsed.tasks
    assert (task.name, task.required, task.published) == ("aime25", True, None)
    assert task.gen_kwargs == {"max_gen_toks": 31744, "do_sample": True, "temperature": 0.6, "top_p": 0.95}
    assert (task.chat_template_kwargs, task.think_end_token) == ({"thinking": True}, "</think>")
    assert "\\boxed{}" in task.system_instruction
    assert (task.repeats, task.drop) == (16, 0.1)
    assert "its score of 90 is of AISBench's prompts" in notes


WRONG = ["Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"]
ITEMS = {
    "gsm8k_gen_0_shot": ({"question": "3 times 6?", "answer": "It is 18.\n#### 18"}, "3 x 6.\n#### ANSWER"),
    "aime2025_gen_0_shot": ({"problem": "3 times 6?", "answer": 18}, "So $3 x 6$ is $\\boxed{ANSWER}$."),
    "gpqa_gen_0_shot": (
        {"Question": "3 times 6?", "Correct Answer": "18", **dict.fromkeys(WRONG, "19")},
        "The answer is ANSWER.",
    ),
    "textvqa_gen": (
        {"file_name": "chart.png", "query": "How high?", "label": ["18"]},
        "Final Answer: ANSWER",
    ),
}


def write_dataset(folder, item):
    if "file_name" in item:
        (folder / "test").mkdir()
        Image.new("RGB", (8, 8)).save(folder / "test" / item["file_name"])
        (folder / "test/metadata.jsonl").write_text(json.dumps(item))
    else:
        for split in ("train", "test"):
            (folder / f"{split}.jsonl").write_text(json.dumps(item))


@pytest.mark.contract
def test_an_answer_in_the_form_that_a_task_asks_for_scores_in_lm_eval(import_case, tmp_path, out):
    import_case(["--seed=1"], benchmarks={name: AIME | {"dataset_conf": name} for name in ITEMS})
    tasks = read_matrix(out / "one.yaml").axes["model"][0].parsed.tasks
    with running_lm_eval(tmp_path):
        for task, (item, form) in zip(tasks, ITEMS.values(), strict=True):
            (data := tmp_path / task.name).mkdir()
            write_dataset(data, item)
            lm_eval = LmEvalProxy(tmp_path, task.model_copy(update={"dataset_path": str(data)}))
            doc = lm_eval.doc(0)
            assert (task.system_instruction or "Final Answer:") in doc.requests[0].text
            for answer, score in ((doc.target.split()[-1], 1), ("7", 0)):
                answers = [form.replace("ANSWER", answer)] * task.repeats
                assert set(lm_eval.grade(0, answers).values()) == {score}


def test_a_small_greedy_task_states_the_drop_that_it_can_see(gate, cli, out):
    gsm8k = {"dataset_conf": "gsm8k/gsm8k_gen_4_shot", "num_prompts": 100, "temperature": 0}
    (task,) = gate(AIME | gsm8k | {"baseline": 50, "threshold": 50})[0].axes["model"][0].parsed.tasks
    assert (task.num_fewshot, task.limit, task.repeats, task.required) == (4, 100, 1, False)
    assert 0.1 < task.drop < 0.2
    assert cli("lint", out, "--release", "0.23.0")[1]["findings"] == []


def test_a_case_that_sends_images_has_an_image_task(gate):
    matrix, notes = gate(AIME | {"dataset_conf": "textvqa/textvqa_gen_base64", "baseline": 80})
    model = matrix.axes["model"][0].parsed
    assert (model.images, model.tasks[0].name, model.tasks[0].apply_chat_template) == (True, "chartqa", True)
    assert "chartqa stands in" in notes


@pytest.mark.parametrize("template", [True, False])
def test_an_image_score_gates_only_if_it_came_through_the_chat_template(cli, tmp_path, out, template):
    task = {"name": "mmmu_val", "metrics": {"name": "acc,none", "value": 0.5}}
    file = {"model_name": "a/b", "model_type": "vllm-vlm", "apply_chat_template": template, "tasks": task}
    (tmp_path / "one.yaml").write_text(json.dumps(file))
    cli("import", tmp_path / "one.yaml", "--out", out)
    model = read_matrix(out / "one.yaml").axes["model"][0].parsed
    assert (model.images, model.tasks[0].apply_chat_template) == (True, True)
    assert bool(model.tasks[0].published) == template


NIGHTLY = """
a3-560t:
  single_node:
    test_config:
      - {config_file_path: both.yaml}
      - {config_file_path: twin.yaml, config_base_path: tests/one/}
a2:
  accuracy:
    nightly: [{model_list: [scored]}]
    pr_only: [{model_list: [asked]}]
"""
WEEKLY = """
a3:
  test_config: [{config_file_path: both.yaml}]
  a5: {test_config: [{config_file_path: twin.yaml, config_base_path: tests/two}]}
"""


@pytest.fixture
def checkout(tmp_path):
    configs = tmp_path / "checkout/.github/workflows/configs"
    configs.mkdir(parents=True)
    (configs / "nightly_config.yaml").write_text(NIGHTLY)
    (configs / "weekly_config.yaml").write_text(WEEKLY)
    return tmp_path / "checkout"


@pytest.mark.parametrize(
    ("path", "options", "tiers", "socs"),
    [
        ("checkout/tests/both.yaml", [], ["nightly", "weekly"], ["a3"]),
        ("checkout/tests/weekly/both.yaml", [], ["weekly"], ["a3"]),
        ("checkout/tests/one/twin.yaml", [], ["nightly"], ["a3"]),
        ("checkout/tests/two/twin.yaml", [], ["weekly"], ["a5"]),
        ("checkout/tests/scored.yaml", [], ["nightly"], ["a2"]),
        ("checkout/tests/asked.yaml", [], ["weekly"], ["a2"]),
        ("checkout/tests/both.yaml", ["--tier", "PR", "--soc", "a2"], ["pr"], ["a2"]),
        ("copies/scored.yaml", ["--workflows", "checkout"], ["nightly"], ["a2"]),
        ("copies/nightly/Qwen-A3B-310P.yaml", [], ["nightly"], ["310p"]),
        ("copies/scored.yaml", [], ["weekly"], []),
    ],
)
def test_a_file_keeps_its_tiers_and_chips(cli, checkout, out, monkeypatch, path, options, tiers, socs):
    monkeypatch.chdir(checkout.parent)
    file = checkout.parent / path
    file.parent.mkdir(parents=True)
    file.write_text("model_name: a/b\n")
    (imported,) = cli("import", path, "--out", out, *options)[1]["imported"]
    matrix = read_matrix(out / imported["matrix"])
    assert (list(matrix.cover), matrix.layer.settings.socs) == (tiers, socs)
    assert any("overrides the workflows" in note for note in imported["notes"]) == ("--tier" in options)


def test_a_folder_without_workflow_configs_is_an_error(tmp_path, out, capsys):
    assert main(["import", str(tmp_path), "--out", str(out), "--workflows", str(tmp_path)]) == 2
    assert "it has no nightly_config.yaml" in capsys.readouterr().err
