import shutil

import pytest

from harness.errors import Findings, HarnessError, InputError
from harness.results.accept import propose
from harness.results.record import CaseResult, CheckResult, Run, case_folder

from .conftest import CHAT


def record(world):
    """Return what `baseline accept` would write after a run with --record."""
    speed = world.speed(recording=True)
    speed.check_counters()
    speed.check_benchmarks()
    run_folder = world.folder / "run"
    shutil.copytree(world.folder / "recorded", case_folder(run_folder, "c") / "recorded", dirs_exist_ok=True)
    check = CheckResult(name="test_benchmarks", outcome="passed", speed=world.results)
    case = CaseResult(id="c", outcome="passed", axes={}, checks=[check])
    run = Run(backend="ascend", recording=True, started=0, ended=1, cases=[case])
    return propose(run, run_folder, world.config.baselines)


@pytest.fixture
def recorded(world):
    world.set_case([CHAT])
    return record(world).write(allow_lower=False)


def test_the_figures_are_those_of_vllm_bench_serve(world):
    world.set_case([CHAT])
    world.noise = 0
    speed = world.speed()
    speed.check_benchmarks()
    assert world.figure("output tokens a second").value == pytest.approx(100)
    assert world.figure("time to first token").value == pytest.approx(10)
    assert world.figure("time per token").value == pytest.approx(10)
    assert speed.awaits_baseline
    assert world.not_judged == ["benchmark chat: no baseline"]


def test_a_rate_spaces_the_requests(world):
    world.set_case([CHAT.model_copy(update={"rate": 0.1})])
    world.speed().check_benchmarks()
    assert world.figure("output tokens a second").value == pytest.approx(0.4, rel=0.01)


def test_a_recorded_baseline_passes_with_one_launch_and_fails_only_after_another(world, recorded):
    assert [str(file.relative_to(world.config.baselines)) for file in recorded] == [
        "toy/benchmarks/toy-tp1-a2.yaml",
        "toy/counters/toy-tp1-a2.yaml",
    ]
    speed = world.speed()
    speed.check_counters()
    speed.check_benchmarks()
    assert (world.outcomes()["passed"], len(world.launched), speed.awaits_baseline) == (7, 1, False)

    world.ours.factor = lambda steps, batch: 1.1
    with pytest.raises(
        Findings, match=r"Slower\. chat: output tokens a second 9\d\.\d+ against .* \(baseline\)"
    ):
        world.speed().check_benchmarks()
    assert len(world.launched) == 2
    world.ours.counts["num_preemptions_total"] = 2
    with pytest.raises(Findings, match=r"preemptions 2 against 0 \(baseline\)"):
        world.speed().check_counters()


def test_one_slow_launch_is_no_failure(world, recorded):
    world.ours.launches = iter([1.3])
    with pytest.raises(HarnessError, match="too noisy to judge speed"):
        world.speed().check_benchmarks()


def test_a_busy_host_can_neither_fail_a_case_nor_record_one(world, recorded):
    world.outside_load = 0.6
    world.speed().check_benchmarks()
    world.ours.factor = lambda steps, batch: 1.1
    with pytest.raises(HarnessError, match=r"(?s)too noisy to judge speed.*used 60% of the cores"):
        world.speed().check_benchmarks()
    assert "failed" not in world.outcomes()
    with pytest.raises(HarnessError, match="too noisy to record speed"):
        world.speed(recording=True).check_benchmarks()


def test_a_published_figure_gates_until_one_is_recorded(world):
    world.set_case([CHAT.model_copy(update={"published": 103})])
    world.speed().check_benchmarks()
    world.set_case([CHAT.model_copy(update={"published": 110})])
    with pytest.raises(Findings, match=r"against 110 \(published\)"):
        world.speed().check_benchmarks()
    assert len(world.launched) == 3
    proposal = record(world)
    with pytest.raises(HarnessError, match=r"worsen output tokens a second in toy-tp1's chat.*--allow-lower"):
        proposal.write(allow_lower=False)
    proposal.write(allow_lower=True)
    world.speed().check_benchmarks()
    assert world.figure("output tokens a second").against == "baseline"


def test_a_slower_recording_needs_consent(world, recorded):
    world.ours.factor = lambda steps, batch: 1.03
    world.ours.blocks = 50
    with pytest.raises(HarnessError, match=r"output tokens a second.*KV cache capacity"):
        record(world).write(allow_lower=False)


def test_other_settings_or_requests_need_a_new_recording(world, recorded):
    world.set_case([CHAT], serve={"async-scheduling": True})
    with pytest.raises(HarnessError, match=r"(?s)the case's settings changed.*HOW TO RECORD"):
        world.speed().check_benchmarks()
    world.set_case([CHAT.model_copy(update={"input": 9})])
    with pytest.raises(HarnessError, match="the requests of the benchmark chat changed"):
        world.speed().check_benchmarks()


def test_a_damaged_baseline_is_named_with_its_line(world, recorded):
    text = recorded[0].read_text()
    recorded[0].write_text(text.replace("time per token:", "time per token: [0, 1]\n      x:"))
    with pytest.raises(InputError, match=r"toy-tp1-a2.yaml:\d+"):
        world.speed().check_benchmarks()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"streamed": lambda tokens: tokens - 1}, "got 3 of its 4 tokens"),
        ({"last_event": '{"error": "code %d"}'}, "A request of the benchmark chat failed: code 4"),
    ],
)
def test_a_short_or_failed_request_is_an_error(world, fault, message):
    world.set_case([CHAT])
    vars(world.ours).update(fault)
    with pytest.raises(HarnessError, match=message):
        world.speed().check_benchmarks()


def test_a_benchmark_must_fit_the_context(world):
    world.set_case([CHAT.model_copy(update={"prefix": 90})])
    with pytest.raises(
        HarnessError, match="needs 102 tokens for each request, and the server's context is 96"
    ):
        world.speed().check_benchmarks()
