import json
import textwrap
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.engines.detect import open_engine
from harness.files import SHIPPED
from harness.lint.files import findings_by_case
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options

HEAD = "backend: ascend\nmodels: {toy: {source: org/toy}}\naxes:\n  model: [toy]\n"


@pytest.fixture
def matrix(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))

    def write(text, name="matrix", head=HEAD):
        (tmp_path / f"{name}.yaml").write_text(head + textwrap.dedent(text))
        return tmp_path / f"{name}.yaml"

    return write


@pytest.fixture
def lint(capsys):
    def run(*words):
        exit_code = main(["lint", "--json", *map(str, words)])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert exit_code == bool(findings)
        return findings

    return run


@pytest.mark.parametrize(
    ("release", "setting", "key", "advice"),
    [
        ("0.30.0", "env: {VLLM_ASCEND_ENABLE_MLAPO: 1}", None, "Use additional_config.enable_mlapo."),
        ("0.30.0", "env: {MSMONITOR_USE_DAEMON: 1}", None, "Use additional_config.msmonitor_use_daemon."),
        ("0.18.0", "additional_config: {enable_mlapo: true}", None, "Use VLLM_ASCEND_ENABLE_MLAPO."),
        ("0.18.0", "env: {VLLM-ASCEND_ENABLE_MLAPO: 1}", None, "Use VLLM_ASCEND_ENABLE_MLAPO."),
        ("0.18.0", "env: {vllm_use_modelscope: 1}", None, "Use VLLM_USE_MODELSCOPE."),
        ("0.18.0", "env: {VLM_USE_MODELSCOPE: 1}", None, "Did you mean VLLM_USE_MODELSCOPE?"),
        ("0.18.0", "env: {VLLM_USE_MODLESCOPE: 1}", None, "Did you mean VLLM_USE_MODELSCOPE?"),
        ("0.18.0", "env: {VLLM_USE_V1: 1}", None, "the releases that do (0.11.0)"),
        ("0.12.0rc1", "env: {VLLM_ENABLE_FUSED_EXPERTS_ALLGATHER_EP: 1}", None, "that do (0.11.0)"),
        ("0.18.0", "additional_config: {enable_weight_nz_layout: true}", None, "Use the `nz` axis"),
        (
            "0.18.0",
            "additional_config: {dynamic_eplb: true}",
            None,
            "additional_config.eplb_config.dynamic_eplb",
        ),
        ("0.18.0", "additional_config: {torchair_graph_config: {mode: x}}", None, "that do (0.11.0)"),
        (
            "0.11.0",
            "additional_config: {ascend_scheduler_config: {enable: true}}",
            "ascend_scheduler_config.enable",
            "Did you mean additional_config.ascend_scheduler_config.enabled?",
        ),
        (
            "0.23.0",
            "serve: {max-model-length: 1}",
            None,
            "no option --max-model-length. Did you mean --max-model-len?",
        ),
    ],
)
def test_a_dead_setting_is_named_with_its_replacement(matrix, lint, release, setting, key, advice):
    path = matrix(setting)
    (finding,) = lint(path, "--release", release)
    assert (finding["file"], finding["line"]) == (str(path), 5)
    assert finding["key"] == (key or setting.split("{")[1].partition(":")[0])
    assert advice in finding["message"]


@pytest.mark.parametrize(
    ("release", "setting"),
    [
        ("0.23.0", "env: {VLLM_ASCEND_ENABLE_MLAPO: 1, HCCL_BUFFSIZE: 1, VLM_OF_MINE: 1}"),
        (
            "0.30.0",
            "additional_config: {refresh: true, recompute_scheduler_enable: true, gdn_prefill_backend: x}",
        ),
        (
            "0.26.0rc1",
            "additional_config: {enable_mlapo: 1, scheduler_config: {batch_job_sched_config: {max_jobs: 1}}}",
        ),
        (
            "0.11.0",
            "additional_config: {ascend_scheduler_config: {enabled: true, enable_chunked_prefill: true}}",
        ),
        ("0.13.0", "additional_config: {weight_prefetch_config: {prefetch_ratio: {attn: {qkv: 1.0}}}}"),
        (
            "0.23.0",
            "serve: {no-enable-prefix-caching: true, max_num_seqs: 1, gpu-memory-util: 0.5, root-path: /}",
        ),
        ("0.23.0", "  old: {a: {releases: '<0.12', env: {VLLM_USE_V1: 1}}, b: {}}"),
    ],
)
def test_a_live_setting_passes(matrix, lint, release, setting):
    assert lint(matrix("\n#\n" + setting), "--release", release) == []


def test_keys_that_the_newest_release_refuses_or_drops_are_findings(matrix, lint):
    keys = {"dspark_expert_pool", "kvpp_config", "enable_sparse_li_c4", "enable_sp_by_pass", "pd_tp_ratio"}
    path = matrix(f"additional_config: {dict.fromkeys([*keys, 'enable_kvpp', 'dump_config_path'], 1)}")
    assert {finding["key"] for finding in lint(path, "--release", "0.35.0rc1")} == keys


def test_schema_errors_are_findings_and_do_not_hide_other_files(matrix, lint, tmp_path):
    matrix("sevre: {}", "a")
    matrix("env: {VLLM_NOPE: 1}", "b")
    matrix("#\n  parallel: [tp2]\ninclude: [{parallel: tp1_ep}]", "c")
    found = [(finding["file"][-6:], finding["line"]) for finding in lint(tmp_path, "--release", "0.23.0")]
    assert found == [("a.yaml", 5), ("b.yaml", 5), ("c.yaml", 7)]


def test_a_task_too_small_for_its_drop_is_a_finding(matrix, lint):
    model = "models: {toy: {source: org/toy, tasks: {name: gsm8k, limit: 10}}}"
    (finding,) = lint(matrix(model, head="backend: ascend\naxes: {model: toy}\n"))
    assert "gsm8k" in finding["message"]


def test_a_checkout_is_read_for_itself(matrix, lint, tmp_path, standin_host):
    (plugin,) = standin_host.folder.glob("engine/lib/*/site-packages/vllm_ascend")
    path = matrix("additional_config: {tomorrow: 1}")
    assert [finding["key"] for finding in lint(path, "--release", plugin.parent)] == ["tomorrow"]
    (plugin / "new.py").write_text("raise SystemExit('imported')\nconfig.additional_config.get('tomorrow')")
    assert lint(path, "--release", plugin.parent) == []


def test_a_release_with_no_snapshot_is_an_error(matrix, capsys):
    assert main(["lint", str(matrix("")), "--release", "0.99.0"]) == 2
    assert "Give --release a checkout" in capsys.readouterr().err


def test_each_matrix_is_linted_by_its_own_backend(matrix, lint, standin_host, tmp_path):
    text = "env: {VLLM_ASCEND_ENABLE_MLAPO: 1}\nserve: {sead: 1}"
    paths = matrix(text, "ascend"), matrix(text, "cpu", HEAD.replace("ascend", "cpu"))
    findings = lint(*paths, "--engine-python", standin_host.engine_python)
    found = [(finding["message"].split()[0], finding["key"]) for finding in findings]
    assert found == [("vllm-ascend", "sead"), ("vLLM", "VLLM_ASCEND_ENABLE_MLAPO"), ("vLLM", "sead")]


def test_a_finding_touches_only_the_cases_launched_with_it(matrix):
    text = "#\n  knob: {kept: {}, removed: {env: {VLLM_NOPE: null}}}\nenv: {VLLM_NOPE: 1}"
    engine = open_engine(Options(release="0.23.0", planning_only=True))
    cases = Planner([read_matrix(matrix(text))], engine, None).plan("pr").cases
    assert len(cases) == 2
    assert list(findings_by_case(engine, cases)) == ["toy-kept"]


@pytest.mark.parametrize("release", ["0.11.0", "0.23.0.post1", "0.35.0rc1"])
def test_the_shipped_matrices_are_clean(lint, release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert lint("--backend", "ascend", "--release", release) == []


@pytest.fixture
def project(tmp_path, monkeypatch, lint):
    """Writes files in a project of its own, and gives the file, line and message of each finding."""
    monkeypatch.chdir(tmp_path)

    def check(files):
        for name, text in {"matrices/m.yaml": HEAD + "  graph: acl_decode", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return [(Path(f["file"]).name, f["line"], f["message"]) for f in lint("--release", "0.23.0")]

    return check


WAIVER = """\
waivers:
  - axes: {model: toy, graph: acl_decode}
    check: test_logprobs
    shows: differ
    reason: known
    link: https://example.org/1
    expires: 2999-01-01
"""


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("model:", "modle:", "Did you mean 'model'?"),
        ("acl_decode", "acl_decod", "Did you mean 'acl_decode'?"),
        ("test_logprobs", "test_logprob", "Did you mean 'test_logprobs'?"),
        ("2999-01-01", "soon", "year-month-day"),
    ],
)
def test_a_mistake_in_a_waiver_is_a_finding(project, right, wrong, words):
    assert project({"fixtures/waivers.yaml": WAIVER}) == []
    ((file, _, message),) = project({"fixtures/waivers.yaml": WAIVER.replace(right, wrong)})
    assert file == "waivers.yaml" and words in message


def test_every_other_file_that_a_run_reads_is_read(project):
    (baseline,) = (SHIPPED / "fixtures/baselines").glob("smollm2-135m/short_cloze-*.yaml")
    tasks = (
        "[{name: a, include_path: ../tasks}, {name: b, include_path: gone}, {name: c, dataset_path: ./no}]"
    )
    found = project(
        {
            "matrices/n.yaml": "backend: ascend\naxes: {model: mine}",
            "matrices/models.yaml": f"models:\n  mine: {{source: a/b, tasks: {tasks}}}",
            "tasks/good.yaml": "task: a\ncustom_dataset: !function items.load",
            "tasks/bad.yaml": "task: b\n\tmetric_list: []",
            f"fixtures/baselines/smollm2-135m/{baseline.name}": baseline.read_text(),
            "fixtures/baselines/toy/moved.yaml": baseline.read_text(),
            "fixtures/baselines/toy/cut.yaml": "format: 1",
            "fixtures/baselines/toy/logprobs-bfloat16.json": "{",
            ".github/pools.yaml": "pools:\n  a2: {lable: npu}",
        }
    )
    assert sorted((file, line) for file, line, _ in found) == [
        ("bad.yaml", 2),
        ("cut.yaml", 1),
        ("logprobs-bfloat16.json", 1),
        ("models.yaml", 2),
        ("models.yaml", 2),
        ("moved.yaml", 1),
        ("pools.yaml", 2),
    ]


@pytest.mark.parametrize("kind", ["benchmarks", "counters"])
def test_a_speed_baseline_is_read_as_one(project, kind):
    text = f"format: 1\nkey: {{kind: {kind}, model: toy, case: toy_tp1, chip: A2, launch: abc}}\n"
    name = f"fixtures/baselines/toy/{kind}/toy_tp1-A2.yaml"
    assert project({name: text}) == []
    ((_, line, message),) = project({name: text + "seconds_to_start: [soon]"})
    assert line == 3 and "number" in message
    ((_, _, message),) = project({name: text.replace("A2", "A3")})
    assert "toy_tp1-A3.yaml" in message


def test_each_matrix_is_planned_for_every_tier(project):
    never = HEAD + "  parallel: tp2\ninclude: {parallel: tp1_ep}"
    weekly = HEAD + "cover: {weekly: each}\nenv: {A: %d}"
    found = project(
        {
            "matrices/a.yaml": never,
            "matrices/b.yaml": never,
            "matrices/c.yaml": weekly % 1,
            "matrices/d.yaml": weekly % 2,
        }
    )
    assert [file for file, _, _ in found] == ["a.yaml", "b.yaml", "d.yaml"]
    assert "also names a different case" in found[2][2]


def test_a_key_cannot_command_the_terminal(matrix, capsys):
    assert main(["lint", str(matrix('"\\e[2Jkey": 1'))]) == 1
    assert "unknown key '\\x1b[2Jkey'" in capsys.readouterr().out


def test_it_says_when_there_is_no_engine_to_check_against(matrix, capsys):
    assert main(["lint", str(matrix("serve: {sead: 1}", head=HEAD.replace("ascend", "cpu")))]) == 0
    assert "settings were not checked" in capsys.readouterr().out
