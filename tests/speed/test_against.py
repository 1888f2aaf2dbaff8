import argparse
import sys
from dataclasses import replace

import pytest

from harness.cli.main import main
from harness.engines.detect import open_other_engine, open_platform
from harness.errors import Findings, HarnessError
from harness.planning.options import SPEED_OPTIONS, declare, to_argv
from harness.platforms.platform import Options
from harness.services.errors import RequestFailed

from .conftest import CHAT


def test_equal_builds_pass_every_check_and_say_what_they_could_see(world):
    world.set_case([CHAT])
    against = world.against()
    against.check_logprobs()
    against.check_counters()
    against.check_speed()
    assert world.measured["generated tokens"]["mean"] == 0
    assert world.outcomes().keys() == {"passed", "not judged"}
    assert world.figure("time to start").outcome == "not judged"
    assert str(world.figure("time of a round")).endswith("could see a slowdown of 5.0%")
    assert world.figure("time per token").against == "other build"
    assert world.launched == ["against", "main", "main", "against"]
    assert list(world.servers) == ["main"]


@pytest.mark.parametrize(
    ("factor", "named"),
    [
        (lambda steps, batch: 1.06, "every workload"),
        (lambda steps, batch: 1.1 if steps == 1 else 1, "prefill"),
        (lambda steps, batch: 1.1 if steps > 1 and batch == 4 else 1, "decode, batch of 4"),
    ],
)
def test_a_slowdown_fails_and_is_named(world, factor, named):
    world.ours.factor = factor
    with pytest.raises(Findings, match=f"^Slower than the other build in {named}: by"):
        world.against().check_speed()


def test_a_slowdown_that_is_significant_but_small_passes(world):
    world.ours.factor = lambda steps, batch: 1.03
    world.against().check_speed()
    assert world.figure("time of a round").interval[0] > 0.02


@pytest.mark.parametrize("card", [0, 1])
def test_a_slow_card_neither_fails_a_build_nor_hides_its_slowdown(world, card):
    world.cards[card] = 1.1
    world.against().check_speed()
    world.ours.factor = lambda steps, batch: 1.1
    with pytest.raises(Findings, match=r"by (9\.|10\.)"):
        world.against().check_speed()


def test_a_noisy_host_is_an_error_that_says_what_it_could_see(world):
    world.noise, world.config = 0.5, replace(world.config, seconds=5)
    with pytest.raises(HarnessError, match=r"too noisy to judge speed.* could see (over )?[\d.]+%"):
        world.against().check_speed()


def test_builds_that_do_not_fit_together_run_in_the_order_abba(world):
    world.lease.cards = (0,)
    world.against().check_speed()
    assert world.launched == ["against", "main", "main", "against"]
    world.ours.factor = lambda steps, batch: 1.1 if steps == 1 else 1
    with pytest.raises(Findings, match=r"Slower\. prefill, batch of 1") as failure:
        world.against().check_speed()
    assert "decode" not in str(failure.value)


def test_launches_that_differ_widely_are_an_error_after_a_second_block(world):
    world.lease.cards = (0,)
    world.ours.launches = iter([1.3, 0.9, 1.2, 0.95])
    with pytest.raises(HarnessError, match="too noisy"):
        world.against().check_speed()
    assert len(world.launched) == 8


def test_a_benchmark_alone_can_fail_the_comparison(world):
    world.set_case([CHAT])
    world.ours.factor = lambda steps, batch: 1.5 if (steps, batch) == (1, 1) else 1
    with pytest.raises(Findings, match=r"Slower\. chat: output tokens a second"):
        world.against().check_speed()


@pytest.mark.parametrize(
    ("error", "subject"),
    [(lambda step: 0.01, "the document"), (lambda step: 0.01 * step.decode, "generated tokens")],
)
def test_a_build_that_is_slightly_wrong_fails(world, error, subject):
    world.ours.logprob_error = error
    with pytest.raises(AssertionError, match=f"Logprobs of {subject} differ from the other build's"):
        world.against().check_logprobs()


@pytest.mark.parametrize(
    ("counter", "value", "named"),
    [
        ("iteration_tokens_total_count", 101, "steps 101 against 100"),
        ("num_preemptions_total", 1, "preemptions 1 against 0"),
        ("prefix_cache_hits_total", 56, "prefix cache hits 56 against 64"),
    ],
)
def test_a_counter_may_not_get_worse_at_all(world, counter, value, named):
    world.ours.counts[counter] = value
    with pytest.raises(Findings, match=f"A counter got worse. fixed queue: {named}"):
        world.against().check_counters()
    world.ours, world.theirs = world.theirs, world.ours
    world.against().check_counters()


def test_drafts_and_an_engine_that_cannot_pause_have_some_slack(world):
    world.ours.pauses = False
    world.ours.counts["iteration_tokens_total_count"] = 103
    world.theirs.counts["spec_decode_num_accepted_tokens_total"] = 400
    world.against().check_counters()
    assert world.not_judged == ["accepted draft tokens: only one side reports it"]
    world.ours.counts["spec_decode_num_accepted_tokens_total"] = 380
    world.against().check_counters()
    world.ours.counts["spec_decode_num_accepted_tokens_total"] = 300
    with pytest.raises(Findings, match="accepted draft tokens 300 against 400"):
        world.against().check_counters()


def test_a_smaller_kv_cache_fails(world):
    world.ours.blocks = 90
    with pytest.raises(Findings, match="KV cache capacity 720 tokens against 800 tokens"):
        world.against().check_counters()


def test_a_fault_of_the_other_build_is_an_error_and_no_failure(world):
    world.theirs.fault = RequestFailed("/v1/completions", 400, "no such option")
    against = world.against()
    for check in (against.check_logprobs, against.check_counters, against.check_speed):
        with pytest.raises(
            HarnessError, match=r"(?s)the other build \(--against\) went wrong.*no such option"
        ):
            check()


def test_a_short_answer_is_an_error_and_no_fast_round(world):
    against = world.against()
    world.servers["main"].edit_reply = lambda body, choices: choices[0]["token_ids"].pop()
    with pytest.raises(HarnessError, match="got 0 of its 1 tokens"):
        against.check_speed()


def test_the_options_survive_a_change_of_folder_and_refuse_a_share_for_a_percentage(capsys):
    parser = argparse.ArgumentParser()
    declare(parser.add_argument, *SPEED_OPTIONS)
    given = parser.parse_args(["--against", "old/bin/python", "--slowdown", "2%"])
    assert given.against.startswith("/")
    assert parser.parse_args(to_argv(given, *SPEED_OPTIONS)) == given
    for words in (["--slowdown", "0.05"], ["--against", ""]):
        with pytest.raises(SystemExit):
            parser.parse_args(words)
    assert "such as 5, not '0.05'" in capsys.readouterr().err


def test_against_must_name_a_program(tmp_path):
    options = Options("cpu")
    platform = open_platform(options)
    assert str(open_other_engine(options, sys.executable, platform).python) == sys.executable
    with pytest.raises(HarnessError, match=f"--against {tmp_path}: not a program"):
        open_other_engine(options, str(tmp_path), platform)


def test_a_wrong_against_aborts_a_bisection(tmp_path):
    assert main(["narrow", "--case", "any", "--backend", "cpu", "--against", str(tmp_path)]) == 128
