import json
import shutil
import subprocess
import sys
import threading
import time

import pytest

import harness
from harness.accuracy.baselines import PACKAGED, read_baseline
from harness.accuracy.gate import shuffled
from harness.accuracy.lm_eval_proxy import DatasetUnavailable, LmEvalProxy
from harness.errors import Findings, HarnessError
from harness.matrix.tasks import Task
from harness.services.errors import RequestFailed, request_error

from .conftest import TASKS

SAMPLED = {"temperature": 0.6}
METRIC = "exact_match,digits"
PUBLISHED = {"scores": {METRIC: 0.9}, "source": "a paper"}


def test_a_healthy_server_passes_early_unless_every_item_is_asked_for(bench):
    bench.adopt()
    server = bench.server()
    (score,) = bench.check(server)
    assert score.passed
    assert score.items_used == len(server.requests) < 200  # no item is sent in vain
    assert f"on {score.items_used} of 300 items; 0 lost, 0 gained; could see a drop of 0.045" in str(score)
    (score,) = bench.check(bench.server(), every_item=True)
    assert (score.items_used, score.score, score.baseline) == (300, 0.9, 0.9)


def test_after_a_flip_more_items_are_sent_ahead_and_the_verdict_is_that_of_all_in_order(bench):
    bench.adopt()
    server, flipped = bench.server(concurrency=64), shuffled(300)[5]
    server.is_wrong = lambda number: (number % 10 == 0) != (number == flipped)
    (score,) = bench.check(server)
    before = [number % 10 != 0 for number in range(300)]
    verdict = harness.judge(before, [right != (number == flipped) for number, right in enumerate(before)])
    assert (score.passed, score.items_used) == (True, verdict.items_used)
    assert score.items_used < len(server.requests) < score.items_used + 64


def test_a_drop_fails_with_the_flipped_answers_and_leaves_the_baseline(bench):
    file = bench.adopt()
    before = file.read_bytes()
    server = bench.server()
    server.is_wrong = lambda number: number % 10 < 3
    with pytest.raises(
        AssertionError, match=r"say#(\d+): 'say \1'\n +expected '\1'\n +answered ' \d+\.'"
    ) as failure:
        bench.check(server)
    (score,) = bench.scores
    offline = harness.judge(read_baseline(file).metrics[METRIC].items, [n % 10 >= 3 for n in range(300)])
    assert (score.passed, score.items_used, score.lost) == (False, offline.items_used, offline.lost)
    assert f"{score.lost} lost, 0 gained" in str(failure.value)
    assert file.read_bytes() == before


def test_items_are_judged_in_their_order_and_a_slow_one_holds_up_no_others(bench):
    server, order, others_done = bench.server(limit=20), shuffled(20), threading.Event()

    def hold_the_first(number):
        if number == order[-1]:
            others_done.set()
        assert number != order[0] or others_done.wait(10)

    server.before_reply = hold_the_first
    (score,) = bench.check(server, recording=True)
    lines = (server.folder / score.answers).read_text().splitlines()
    assert [json.loads(line)["index"] for line in lines] == list(order)


def refuse():
    raise RequestFailed("/v1/completions", 400, "This model's maximum context length is 8 tokens.")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (refuse, "say#7 has no answer, so there is no score.*HTTP 400.*raise `max-model-len`"),
        (lambda: {"text": None}, "say#7: the server's reply is malformed"),
    ],
)
def test_a_failed_request_is_an_error_not_a_wrong_answer(bench, fault, words):
    server = bench.server(limit=20)
    server.before_reply = lambda number: fault() if number == 7 else None
    with pytest.raises(HarnessError, match=words):
        bench.check(server, recording=True)
    assert not bench.scores


def send_nan_as_vllm_does():
    raise request_error("/v1/completions", 400, "Out of range float values are not JSON compliant")


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (send_nan_as_vllm_does, "computed NaN"),
        (lambda: {"logprobs": {"token_logprobs": [None, float("nan")]}}, "computed NaN"),
        (lambda: {"finish_reason": "abort"}, "gave up on a request"),
    ],
)
def test_the_engines_own_fault_fails_the_check_and_later_tasks_are_scored(bench, fault, words, recording):
    published = {"scores": {"acc,none": 0.9}, "source": "a paper"}
    later = {"limit": 5, "published": PUBLISHED}
    server = bench.server(name="parity", limit=20, published=published, then=[later])
    server.before_reply = lambda number: fault() if number == 7 else None
    with pytest.raises(Findings, match=f"The engine failed on parity#7.*{words}"):
        bench.check(server, recording=recording)
    assert [score.task for score in bench.scores] == ["say"]


def test_no_baseline_is_an_error_with_the_way_to_record_one(bench):
    bench.adopt(limit=20)
    for server, chip in ((bench.server(limit=20), "a3"), (bench.server(limit=20, num_fewshot=1), "cpu")):
        with pytest.raises(
            HarnessError, match=f"m has no baseline for say in bfloat16 on {chip}(?s:.*)HOW TO"
        ):
            bench.check(server, chip=chip)
    assert bench.check(bench.server(limit=20, required=False), chip="a3") == []
    assert bench.not_judged == ["task say: no baseline"]
    assert bench.check(bench.server(limit=20, required=False))


def test_a_changed_tokenizer_or_task_is_refused(bench, tmp_path):
    (tmp_path / "own").mkdir()
    original = bench.matrix().axes["model"][0].parsed.tasks[0].include_path
    (tmp_path / "own" / "say.yaml").write_text(f"include: {original}/say.yaml\ndescription: 'Please '")
    bench.adopt(limit=20)
    with pytest.raises(HarnessError, match="the prompts, items or grading of say changed"):
        bench.check(bench.server(limit=20, include_path="own"))
    server = bench.server(limit=20)
    server.first_token = 1
    with pytest.raises(HarnessError, match="the tokenizer or chat template of say changed"):
        bench.check(server)
    assert not server.requests


def test_a_group_pairs_its_means_and_gives_other_metrics_a_tolerance(bench):
    bench.adopt(name="everything", limit=20)
    server = bench.server(name="everything", limit=20)
    server.usual_logprob = -1.02
    scores = {score.metric: score for score in bench.check(server)}
    assert [scores[name].score for name in (METRIC, "acc,none")] == [0.9, 0.9]
    bits = scores["prose/bits_per_byte,none"]
    assert (bits.baseline, bits.threshold) == pytest.approx((1.4427, 1.4427 * 1.03), abs=1e-4)
    server.usual_logprob = -1.04
    with pytest.raises(AssertionError, match=r"bits_per_byte,none: 1.5004 against 1.4427.*limit is 1.4860"):
        bench.check(server)


def test_a_chat_task_sends_its_examples_as_turns(bench):
    options = {"enable_thinking": False}
    server = bench.server(limit=1, num_fewshot=1, apply_chat_template=True, chat_template_kwargs=options)
    bench.check(server, recording=True)
    (body,) = server.requests
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
    assert (body["chat_template_kwargs"], body["max_tokens"], body["temperature"]) == (options, 6, 0)


def test_choices_follow_the_chat_template_directly(bench):
    server = bench.server(name="parity", limit=10, apply_chat_template=True)
    assert bench.check(server, recording=True)[0].score == 0.9
    assert "say 3odd" in ["".join(map(chr, body["prompt"][0])) for body in server.requests]


def test_stop_strings_past_the_servers_limit_still_cut_the_answer(bench):
    server = bench.server(limit=1, gen_kwargs={"until": ["a", "b", "c", "d", "!"]})
    server.before_reply = lambda number: {"text": "no! 0"}
    assert bench.check(server, recording=True)[0].score == 0
    assert server.requests[0]["stop"] == ["a", "b", "c", "d"]


def test_a_published_score_allows_three_standard_errors_until_a_baseline_is_recorded(bench):
    server = bench.server(limit=100, published=PUBLISHED)
    server.is_wrong = lambda number: number < 25
    assert bench.check(server)[0].items_used == 100
    server.is_wrong = lambda number: number < 26
    with pytest.raises(
        AssertionError, match=r"0.7400 against 0.9000 \(published\)(?s:.*)Published in: a paper"
    ):
        bench.check(server)
    bench.adopt(limit=100)
    assert bench.check(bench.server(limit=100, published=PUBLISHED))[0].against == "baseline"


def test_a_published_score_of_other_items_is_refused(bench):
    with pytest.raises(HarnessError, match="say has 20 items here, but its published score is of 300"):
        bench.check(bench.server(limit=20, published=PUBLISHED | {"items": 300}))


def test_after_waking_a_server_is_paired_with_its_own_answers(bench):
    bench.adopt()
    server = bench.server()
    server.is_wrong = lambda number: False  # better than its baseline
    bench.check(server)
    asked = len(server.requests)
    with pytest.raises(AssertionError, match="before sleep"), bench.evaluator(server).assert_no_drop():
        assert len(server.requests) == asked
        server.is_wrong = lambda number: number % 2 == 0
    assert any(number % 10 == 0 for number in shuffled(300)[: bench.scores[0].items_used])
    assert bench.scores[0].baseline == 1


def test_without_per_item_scores_a_server_is_scored_before_it_sleeps(bench):
    server = bench.server(limit=20, published=PUBLISHED)
    with bench.evaluator(server).assert_no_drop():
        assert len(server.requests) == 20
    assert bench.scores[0].passed


def test_data_can_come_from_a_folder(bench, tmp_path):
    for folder, name, text in (
        ("data", "test.jsonl", '{"q": "say 4", "a": "4"}\n{"q": "say 5", "a": "5"}\n'),
        (
            "own",
            "t.yaml",
            "{task: t, dataset_name: main, test_split: test, doc_to_text: q, doc_to_target: a}",
        ),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(text)
    assert (
        bench.check(bench.server(name="t", include_path="own", dataset_path="data"), recording=True)[
            0
        ].items_used
        == 2
    )
    with pytest.raises(HarnessError, match=r"matrix.yaml:\d+: there is no folder .*dtaa"):
        bench.check(bench.server(dataset_path="./dtaa"), recording=True)


def test_a_broken_task_file_is_named(bench, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "t.yaml").write_text("task: t\n  oops: [")
    with pytest.raises(HarnessError, match=r't\.yaml", line 2'):
        bench.check(bench.server(name="t", include_path="own"), recording=True)


def test_the_shipped_task_is_the_one_that_its_baseline_was_recorded_on(run_folder):
    baseline = read_baseline(PACKAGED / "smollm2-135m" / "short_cloze-bfloat16-cpu.yaml")
    info = LmEvalProxy(run_folder, Task(name="short_cloze")).info()
    (metric,) = baseline.metrics.values()
    assert (info.fingerprint, info.items) == (baseline.prompts, len(metric.items))
    assert info.items >= 1300
    assert 0.6 < metric.score < 0.9


def test_the_plugin_imports_no_large_library():
    code = "import sys, harness.plugin.reports; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"lm_eval", "datasets", "numpy", "torch", "transformers"} & set(imported.stdout.split())


def test_editing_an_optional_task_does_not_turn_its_gate_off(bench):
    bench.adopt(limit=20)
    with pytest.raises(HarnessError, match=r"are \{'limit': 30\}, and .* recorded with \{'limit': 20\}"):
        bench.check(bench.server(limit=30, required=False))
    assert bench.check(bench.server(limit=30, required=False, then=[{"limit": 20}]))[0].passed
    assert "task say: no baseline" in bench.not_judged


@pytest.mark.parametrize("serve", [{"hf-overrides": {"rope_theta": 1e6}}, {"load-format": "dummy"}])
def test_options_that_change_the_answers_need_their_own_baseline(bench, serve):
    plain = bench.adopt(limit=20)
    assert plain.name == "say-7bfe3909-bfloat16-cpu.yaml"
    with pytest.raises(HarnessError, match="These options change the answers"):
        bench.check(bench.server(limit=20, serve=serve))
    bench.adopt(limit=20, serve=serve)
    assert bench.check(bench.server(limit=20, serve=serve))[0].passed
    for file in bench.baselines.rglob("*.yaml"):
        assert bench.baselines / read_baseline(file).key.path == file


def test_each_task_and_metric_that_fell_is_a_finding_of_its_own(bench):
    tasks = {"name": "everything", "limit": 20, "then": [{"limit": 20}]}
    bench.adopt(**tasks)
    server = bench.server(**tasks)
    server.is_wrong = lambda number: True
    with pytest.raises(Findings) as failure:
        bench.check(server)
    subjects = {finding.partition(":")[0] for finding in failure.value.findings}
    assert subjects == {
        f"Accuracy dropped. {subject}"
        for subject in (f"everything {METRIC}", "everything acc,none", f"say {METRIC}")
    }


def test_a_baseline_too_low_to_fall_is_refused(bench):
    bench.adopt(limit=8)
    with pytest.raises(HarnessError, match=r"too low to fall \(exact_match,digits 0.8750\)"):
        bench.check(bench.server(limit=8))


def test_a_task_that_cannot_see_its_drop_says_what_would(bench):
    bench.adopt(limit=20)
    bench.check(bench.server(limit=20))
    assert bench.not_judged == ["task say: cannot see a drop of 0.03 (about 500 items would)"]
    bench.adopt(limit=20, gen_kwargs=SAMPLED)
    bench.check(bench.server(limit=20, gen_kwargs=SAMPLED))
    assert bench.not_judged == ["task say: cannot see a drop of 0.03 (`repeats: 64` would)"]


def test_each_item_and_repeat_has_its_own_seed_in_every_run(bench):
    task = {"name": "twice", "limit": 5, "repeats": 4, "gen_kwargs": SAMPLED, "concurrency": 1}
    seeds = []
    for _ in range(2):
        server = bench.server(**task)
        server.is_wrong = lambda number, server=server: len(server.requests) % 8 == 0
        (score,) = bench.check(server, recording=True)
        seeds.append([body["seed"] for body in server.requests])
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 5 * 2 * 4
    assert score.score == 0.75
    with pytest.raises(HarnessError, match="`repeats` needs sampling"):
        bench.check(bench.server(limit=1, repeats=2), recording=True)


def test_a_group_that_counts_its_tasks_equally_is_scored_and_judged_so(bench):
    bench.adopt(name="uneven", limit=100)
    published = {"scores": {METRIC: 0.9}, "source": "a paper"}
    for chip in ("cpu", "a3"):  # against its baseline, then against the published score
        server = bench.server(name="uneven", limit=100, published=published)
        server.is_wrong = lambda number: number >= 500  # the large task gains 10, and the small one loses 18
        with pytest.raises(Findings, match=r"0\.5000 against 0\.9000"):
            bench.check(server, chip=chip, every_item=True)


def test_prompts_get_the_tokenizers_bos_token_unless_the_baseline_had_none(bench):
    def prompts(recording, **task):
        server = bench.server(name="parity", limit=20, **task)
        server.bos = "^"
        bench.check(server, recording=recording)
        return {"".join(map(chr, body["prompt"][0])) for body in server.requests}

    assert "^say 3 odd" in prompts(recording=True)
    assert "say 3odd" in prompts(recording=True, apply_chat_template=True)
    file = bench.adopt(name="parity", limit=20, add_bos_token=False)
    assert "add_bos_token" not in file.read_text()
    assert "say 3 odd" in prompts(recording=False)
    with pytest.raises(HarnessError, match="the tokenizer or chat template of parity changed"):
        prompts(recording=False, add_bos_token=True)


def test_only_the_answer_of_a_thinking_model_is_graded(bench):
    server = bench.server(limit=1, think_end_token="</think>")
    server.before_reply = lambda number: {"text": "Is it 7?\nNo.</think>\n\n0\n8"}
    assert bench.check(server, recording=True)[0].score == 1
    assert (server.requests[0]["stop"], server.requests[0]["add_special_tokens"]) == ([], True)


def test_the_tokens_of_prompt_logprobs_in_flight_are_limited(bench, monkeypatch):
    monkeypatch.setattr("harness.accuracy.client.PROMPT_LOGPROB_TOKENS", 25, raising=False)
    server, in_flight, seen = bench.server(name="parity", limit=10, concurrency=16), [], []

    def linger(number):
        in_flight.append(number)
        time.sleep(0.005)
        seen.append(len(in_flight))
        in_flight.pop()

    server.before_reply = linger
    bench.check(server, recording=True)
    assert max(seen) <= 2  # each has 9 or 10 tokens
    monkeypatch.setattr("harness.accuracy.client.PROMPT_LOGPROB_TOKENS", 1)
    assert bench.check(server, recording=True)[0].score == 0.9


def write_dataset(folder):
    folder.mkdir()
    rows = [json.dumps({"text": f"say {number}", "word": str(number)}) for number in range(3)]
    (folder / "test.jsonl").write_text("\n".join(rows))
    return str(folder)


def test_prompts_do_not_depend_on_the_cache_or_on_earlier_tasks(run_folder, tmp_path):
    data = write_dataset(tmp_path / "drawn")
    fingerprints = set()
    for drop in (0.1, 0.2):  # so that the task is loaded twice
        task = Task(name="shuffled", include_path=str(TASKS), dataset_path=data, drop=drop)
        fingerprints.add(LmEvalProxy(run_folder, task).info().fingerprint)
    assert len(fingerprints) == 1
    assert not list((run_folder / "datasets").rglob("cache-*.arrow"))


def test_a_cached_dataset_needs_no_request_and_a_missing_one_names_the_remedy(run_folder, tmp_path, hub):
    def items(dataset):
        task = Task(name="shuffled", include_path=str(TASKS), dataset_path=dataset)
        return LmEvalProxy(run_folder, task).info().items

    items(write_dataset(tmp_path / "numbers"))
    (run_folder / "datasets" / "numbers").rename(run_folder / "datasets" / "org___numbers")
    hub.paths.clear()
    assert (items("org/numbers"), hub.paths) == (3, [])
    with pytest.raises(DatasetUnavailable, match=r"dataset org/missing(?s:.*)HF_ENDPOINT=.*`dataset_path`"):
        items("org/missing")
    assert any("org/missing" in path for path in hub.paths)


def test_tasks_without_data_or_baseline_are_named_and_the_rest_is_judged(bench):
    lost = {"name": "shuffled", "dataset_path": "org/lost", "published": PUBLISHED}
    rest = [{"name": "parity", "required": False}, {"limit": 20, "published": PUBLISHED}]
    server = bench.server(**lost, then=rest)
    with pytest.raises(HarnessError, match="task shuffled: cannot load the dataset org/lost"):
        bench.check(server)
    assert [score.task for score in bench.scores] == ["say"]
    left_out = ["task parity: no baseline", "task shuffled: no dataset"]
    assert bench.not_judged == [*left_out, "task say: a published score cannot show a drop of 0.03"]
    with bench.evaluator(server).assert_no_drop():
        assert bench.not_judged == left_out


def test_a_metric_too_low_to_fall_is_named_while_the_others_are_judged(bench):
    servers = [bench.server(name="everything", limit=20) for _ in range(2)]
    for server in servers:
        server.before_reply = lambda number: {"text": "no idea"}
    bench.check(servers[0], recording=True)
    shutil.copytree(servers[0].folder / "recorded", bench.baselines)
    assert len(bench.check(servers[1])) == 3
    assert f"task everything: {METRIC} is too low to fall" in bench.not_judged


def test_another_build_takes_the_place_of_the_baseline(bench):
    theirs = bench.evaluator(bench.server(limit=100), against=dict).measure()
    (score,) = bench.check(bench.server(limit=100), against=lambda: theirs)
    assert (score.passed, score.against, score.lost) == (True, "other build", 0)
    server = bench.server(limit=100)
    server.is_wrong = lambda number: number % 2 == 0
    with pytest.raises(Findings, match=r"Accuracy dropped.*\(other build\)"):
        bench.check(server, against=lambda: theirs)
