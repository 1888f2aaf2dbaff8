import re

import pytest

from harness.engines.detect import open_engine
from harness.errors import HarnessError, InputError
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options

MODELS = """
backend: ascend
models:
  dense: {source: org/dense, heads: 6, experts: 0, model_type: qwen3}
  moe: {source: org/moe, heads: 8, experts: 8, model_type: qwen3_moe}
"""


@pytest.fixture
def planner(tmp_path):
    def planner(*texts, cards=None, release="0.23.0", soc="a2"):
        paths = [tmp_path / f"m{number}.yaml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(MODELS + text, encoding="utf-8")
        engine = open_engine(Options("ascend", release=release, soc=soc, planning_only=True))
        return Planner([read_matrix(path) for path in paths], engine, cards)

    return planner


def ids(planner, tier="pr"):
    return [case.id for case in planner.plan(tier).cases]


def reasons(planner):
    return {omission.reason: omission.count for omission in planner.plan("pr").left_out}


def test_what_cannot_work_is_left_out_with_its_reason(planner):
    planned = planner(
        """
axes: {model: [dense, moe], parallel: [tp2, tp4, tp2_ep, dp4_tp2]}
exclude: {model: moe, parallel: tp2, why: too slow}
cover: all
""",
        cards=4,
    )
    assert ids(planned) == ["dense-tp2", "moe-tp2_ep", "moe-tp4"]
    assert reasons(planned) == {
        "EP needs a mixture-of-experts model": 1,
        "6 attention heads do not divide by TP 4": 1,
        "too slow": 1,
        "needs 8 cards, and this run has 4": 2,
    }


def test_a_tier_left_out_runs_nothing(planner):
    planned = planner("axes: {model: dense}\ninclude: {model: dense}\ncover: {weekly: each}")
    assert (ids(planned), ids(planned, "weekly")) == ([], ["dense"])


def test_an_include_takes_the_simplest_values_and_may_leave_the_axes(planner):
    planned = planner("""
axes: {model: [dense, moe], parallel: [tp2, tp1], graph: [acl, eager]}
include: [{parallel: dp2_ep}, {model: dense, graph: acl}]
cover: none
""")
    assert ids(planned) == ["dense-tp1-acl", "moe-dp2_ep-eager"]


def test_an_include_that_could_never_work_is_an_error(planner):
    with pytest.raises(InputError, match=r"m0.yaml:8: this include could never work: EP needs a mixture"):
        planner("axes: {model: [dense, moe], parallel: tp2_ep}\ninclude:\n- {model: dense}")


def test_an_include_too_wide_for_this_host_is_left_out(planner):
    planned = planner("axes: {model: moe, parallel: tp2}\ninclude: {parallel: tp8}", cards=2)
    assert (ids(planned), reasons(planned)) == (["moe-tp2"], {"needs 8 cards, and this run has 2": 1})


def test_releases_and_chips_limit_a_value(planner):
    text = """
axes:
  model: dense
  comm: {plain: {}, old: {releases: "<0.13", env: {A: 1}}, wide: {socs: A3, env: {B: 1}}}
"""
    assert ids(planner(text)) == ["dense-plain"]
    assert "comm old is for releases <0.13, not 0.23.0" in reasons(planner(text))
    assert ids(planner(text, release="0.11.0", soc="a3")) == ["dense-old", "dense-plain", "dense-wide"]


def test_a_repeat_is_left_out_only_beside_its_twin(planner):
    assert ids(planner("axes: {model: dense, nz: [0, 1, 2]}")) == ["dense-nz0", "dense-nz2"]
    assert ids(planner("axes: {model: dense, nz: [1, 2]}")) == ["dense-nz1", "dense-nz2"]


def test_a_refusal_is_one_case_for_each_model_and_nz_mode(planner):
    planned = planner("axes: {model: dense, parallel: [tp2, tp1], sleep: [1, 2], nz: [0, 1, 2]}")
    refused = [case.id for case in planned.plan("weekly").cases if case.expect == "refusal"]
    assert refused == ["dense-tp1-sleep1-nz1-refused", "dense-tp1-sleep1-nz2-refused"]
    assert planned.case(refused[0]).expect == "refusal"


def test_one_configuration_runs_once_whatever_the_order_of_files(planner):
    texts = "axes: {model: dense, parallel: tp2}", "axes: {model: dense, parallel: tp2}\nname: again"
    assert ids(planner(*texts)) == ids(planner(*reversed(texts))) == ["dense-tp2"]
    assert reasons(planner(*texts)) == {"the same launch and checks as dense-tp2": 1}


def test_one_id_for_two_cases_is_an_error_that_a_name_resolves(planner):
    plain, other = "axes: {model: dense}", "axes: {model: dense}\nenv: {A: 1}\ncover: {weekly: each}"
    with pytest.raises(InputError, match="the ID dense also names a different case"):
        ids(planner(plain, other))
    assert ids(planner(plain, other + "\nname: with-a"), "weekly") == ["dense", "dense-with_a"]


def test_a_plain_twin_keeps_what_serving_needs_and_drops_the_tuning(planner):
    planned = planner("axes: {model: moe, parallel: tp2}\nserve: {seed: 1}\nadditional_config: {a: 1}")
    plain = planned.plain(planned.case("moe-tp2"), "eager")
    plain_id = "moe-tp2-eager-plain-of-moe-tp2"
    assert planned.case(plain_id).serve == plain.serve
    assert (plain.id, plain.serve, plain.additional_config) == (plain_id, {"seed": 1}, {})
    assert planned.plain(plain, "ge") is None


def test_any_valid_point_can_be_asked_for(planner):
    planned = planner("axes: {model: [dense, moe], parallel: [tp1, tp2, tp4], graph: [eager, acl]}", cards=2)
    case = planned.case("moe-tp2-acl")
    assert planned.vary(case, {"graph": "eager"}).id == "moe-tp2-eager"
    assert planned.vary(case, {"parallel": "tp4"}) is None
    assert planned.simplest(case).id == "moe-tp1-eager"
    assert planned.simplest(planned.case("moe-tp1-eager")) is None
    with pytest.raises(HarnessError, match="cannot run: needs 4 cards, and this run has 2"):
        planned.case("moe-tp4-acl")
    with pytest.raises(HarnessError, match="Did you mean moe-tp2-eager"):
        planned.case("moe-tp2-eagre")


def test_values_with_one_launch_all_run_but_are_not_each_others_reference(planner):
    planned = planner("""  copy: {like: dense}
axes: {model: [dense, copy], load: {light: {env: {A: 1}}, heavy: {env: {A: 1}}}}
cover: all""")
    assert ids(planned) == ["copy-heavy", "copy-light", "dense-heavy", "dense-light"]
    assert planned.simplest(planned.case("dense-heavy")) is None


def test_an_nz_mode_with_settings_of_its_own_is_no_duplicate(planner):
    assert ids(planner("axes: {model: dense, nz: {0: {}, 1: {env: {A: 1}}}}")) == ["dense-nz0", "dense-nz1"]


def test_names_in_any_script_stay_apart(planner):
    planned = planner("""  qwen3-微调: {source: org/tuned}
  qwen3-原版: {source: org/original}
  我的模型: {source: org/mine}
axes: {model: [qwen3-微调, qwen3-原版, 我的模型], graph: eager}""")
    cases = planned.plan("pr").cases
    assert {case.model_name: case.model.source for case in cases} == {
        "qwen3-微调": "org/tuned",
        "qwen3-原版": "org/original",
        "我的模型": "org/mine",
    }
    assert all(re.fullmatch(r"[a-z0-9_]+-eager", case.id) for case in cases)
    assert [planned.case(case.id).model_name for case in cases] == [case.model_name for case in cases]
    assert planned.case("qwen3_微调-eager").model.source == "org/tuned"


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("cover: 3", "over 300,000 tuples"),
        ("cover: all", "over 300,000 tuples"),
        ("include: {{a: {0}, b: {0}, c: {0}}}", "lists 1,000,000 combinations"),
    ],
)
def test_a_million_cases_are_refused(planner, rest, words):
    labels = [f"v{number}" for number in range(100)]
    values = {label: {"env": {"A": label}} for label in labels}
    with pytest.raises(InputError, match=words):
        ids(planner(f"axes: {{model: dense, a: &v {values}, b: *v, c: *v}}\n{rest.format(labels)}"))
