import codecs
import json

import pytest

from harness.cli.main import main

HEAD = "backend: ascend\nmodels: {toy: {source: org/toy}}\n"
AXES = "axes: {model: toy}\n"


@pytest.fixture
def fix(tmp_path, capsys):
    """Fixes a matrix, for its new text and the report."""

    def run(text, release="0.35.0rc1"):
        (tmp_path / "m.yaml").write_text(HEAD + text, encoding="utf-8")
        code = main(["lint", "--fix", "--json", "--release", release, str(tmp_path / "m.yaml")])
        report = json.loads(capsys.readouterr().out)
        assert code == bool(report["findings"])
        return (tmp_path / "m.yaml").read_text(encoding="utf-8").removeprefix(HEAD), report

    return run


def test_settings_are_removed_or_moved_and_every_comment_stays(fix):
    text, report = fix(
        """\
axes: {model: toy}  # 模型
env:
  # Tuned in March.
  HCCL_BUFFSIZE:   "512"
  VLLM_USE_V1: "#1"  # for the old engine
  VLLM_ASCEND_ENABLE_MLAPO: 0  # too much memory
  VLLM_ASCEND_BALANCE_SCHEDULING: 1

additional_config:
  ascend_scheduler_config:
    # off since 0.9
    enabled: false
  enable_weight_nz_layout: true
  enable_cpu_binding: true
# The end.
"""
    )
    assert (
        text
        == """\
axes: {model: toy}  # 模型
env:
  # Tuned in March.
  HCCL_BUFFSIZE:   "512"
  # for the old engine

additional_config:
  # off since 0.9
  enable_cpu_binding: true
  # too much memory
  enable_mlapo: 0
  scheduler_config:
    enable_balance_scheduling: 1
# The end.
"""
    )
    assert report["findings"] == []
    assert [change["line"] for change in report["fixed"]] == [7, 8, 9, 12, 15]
    assert report["fixed"][1]["message"].endswith("to additional_config.enable_mlapo, where it takes effect.")
    assert "use the `nz` axis" in report["fixed"][4]["message"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("env: {VLLM_USE_V1: 1, A: 1, VLLM_RPC_TIMEOUT: 2}", "env: {A: 1}"),
        ("env: {\n  VLLM_USE_V1: 1,\n  A: 1,  # a\n}", "env: {\n  A: 1,  # a\n}"),
        ("env:\n  VLLM_USE_V1: 1\nserve: {seed: 1}", "serve: {seed: 1}"),
        ("serve: {gone_thing: 1, seed: 1}", "serve: {seed: 1}"),
        ("ENV: {VLLM_ASCEND_ENABLE_MLAPO: '1'}", "additional_config:\n  enable_mlapo: 1"),
        ("env: {vllm-use-modelscope: true, A: 1}", "env: {A: 1, VLLM_USE_MODELSCOPE: true}"),
        (
            "additional_config:\n    refresh: true\nenv:\n  VLLM_ASCEND_ENABLE_MLAPO: 0  # why\n  A: 1",
            "additional_config:\n    refresh: true\n    # why\n    enable_mlapo: 0\nenv:\n  A: 1",
        ),
        # The value that the engine has been reading stands.
        (
            "env: {VLLM_ASCEND_ENABLE_MLAPO: 1}\nadditional_config: {enable_mlapo: false}",
            "additional_config: {enable_mlapo: false}",
        ),
    ],
)
def test_each_way_of_writing_a_setting(fix, before, after):
    text, report = fix(AXES + before)
    assert (text, report["findings"]) == (f"{AXES}{after}\n", [])


def test_a_key_becomes_a_variable_for_an_older_release(fix):
    text, _ = fix(AXES + "additional_config: {enable_mlapo: true}\n", "0.18.0")
    assert text == AXES + "env:\n  VLLM_ASCEND_ENABLE_MLAPO: 1\n"


def test_a_null_follows_its_setting_and_an_axis_keeps_its_settings(fix):
    text, report = fix(
        """\
axes:
  model: toy
  fused:
    - usual
    - plain: {env: {VLLM_ASCEND_ENABLE_MLAPO: null}}
  engine: {old: {env: {VLLM_USE_V1: 0}}}
env: {VLLM_ASCEND_ENABLE_MLAPO: 1}
"""
    )
    assert report["findings"] == []
    assert "- plain: {additional_config: {enable_mlapo: null}}\n  engine: {old: {env: {}}}\n" in text


def test_an_anchor_is_edited_only_if_all_its_users_are_wrong(fix):
    axes = "axes:\n  model: toy\n  mine:\n    a: {env: &env {VLLM_USE_V1: 1, A: 1}}\n"
    text, report = fix(axes + "    b: {env: {<<: *env, B: 1}}\n")
    assert ("VLLM_USE_V1" in text, report["findings"]) == (False, [])

    kept = axes + "    b: {releases: 0.11.0, env: *env}\n"
    text, report = fix(kept)
    assert (text, [finding["key"] for finding in report["findings"]]) == (kept, ["VLLM_USE_V1"])


@pytest.mark.parametrize("setting", ["serve: {max-model-length: 1}\n", "sevre: {}\n"])
def test_a_typo_is_left_to_its_author(fix, setting):
    text, report = fix(AXES + setting)
    assert (text, len(report["findings"]), report["fixed"]) == (AXES + setting, 1, [])


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
def test_a_catalog_keeps_its_link_mode_bom_and_line_endings(tmp_path, newline):
    catalog = tmp_path / "shared.txt"
    kept = codecs.BOM_UTF8 + b"models:\n  mine:\n    source: a/b\n".replace(b"\n", newline)
    catalog.write_bytes(kept + b"    env: {VLLM_USE_V1: 1}" + newline)
    catalog.chmod(0o600)
    (tmp_path / "models.yaml").symlink_to(catalog)
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text(f"backend: ascend\nname: {name}\naxes: {{model: mine}}\n")
    assert main(["lint", "--fix", "--release", "0.23.0", str(tmp_path)]) == 0
    assert (catalog.read_bytes(), catalog.stat().st_mode & 0o777) == (kept, 0o600)


def test_nothing_is_deleted_for_a_release_that_was_only_assumed(tmp_path, capsys):
    (tmp_path / "m.yaml").write_text(text := HEAD + AXES + "env: {VLLM_USE_V1: 1}\n")
    assert main(["lint", "--fix", str(tmp_path)]) == 2
    assert "Name it with --release" in capsys.readouterr().err
    assert (tmp_path / "m.yaml").read_text() == text


def test_each_role_of_a_pair_is_fixed_by_itself(fix):
    axes = "axes: {model: toy, parallel: p_tp1_d_tp1}\n"
    decode = "decode: {additional_config: {enable_mlapo: 0}}\n"
    text, _ = fix(axes + "prefill: {env: {VLLM_ASCEND_ENABLE_MLAPO: 1}}\n" + decode)
    assert text == axes + "prefill: {additional_config: {enable_mlapo: 1}}\n" + decode


def test_a_matrix_for_another_chip_is_fixed_too(fix):
    assert fix(AXES + "socs: a5\nenv: {VLLM_USE_V1: 1}\n")[0] == AXES + "socs: a5\n"
