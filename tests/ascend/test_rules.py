import pytest


@pytest.mark.parametrize(
    ("axes", "release", "soc", "reason"),
    [
        ("model: deepseek-v2-lite, graph: ge", "0.13.0", "a2", "has no GE"),
        ("model: qwen3-8b", "0.12.0rc1", "a2", "crashes on a request for prompt logprobs"),
        ("model: deepseek-v2-lite, graph: ge, parallel: dp4_tp2_ep", "0.11.0", "a2", "fewer than 16 cards"),
        ("model: qwen3-8b, graph: ge", "0.11.0", "a2", "no implementation of qwen3"),
        ("model: deepseek-v2-lite, graph: ge, parallel: pp2", "0.11.0", "a2", "first pipeline stage"),
        ("model: qwen3-8b, graph: acl_full", "0.11.0", "a2", "has no FULL graphs"),
        ("model: qwen3-8b, graph: acl_both", "0.18.0", "a3", "has no FULL_AND_PIECEWISE"),
        ("model: deepseek-v2-lite, graph: acl_full", "0.23.0", "a2", "MLA"),
        ("model: qwen3-8b, nz: 2", "0.11.0", "a2", "no NZ mode 2"),
        ("model: qwen3-8b-w8a8, sleep: 2", "0.23.0", "a2", "cannot reload quantized"),
        ("model: qwen3-1.7b-w4a8", "0.30.0", "a2", "no W4A8 for dense"),
        ("model: qwen3-30b-a3b", "0.23.0", "a2", "57 GiB of weights do not fit on 1 x 64 GiB"),
        ("model: qwen3-8b", "0.11.0", "a5", "A5"),
        ("model: qwen3-8b", "0.23.0", "310p", "no bfloat16"),
    ],
)
def test_what_cannot_run_as_labelled_is_left_out_with_the_reason(plan, axes, release, soc, reason):
    _, planned = plan(axes, release, soc)
    assert planned.cases == []
    assert reason in planned.left_out[0].reason


@pytest.mark.parametrize(
    ("model", "release", "modes"),
    [
        ("qwen3-8b", "0.11.0", [0]),
        ("qwen3-8b", "0.23.0", [0, 2]),
        ("qwen3-8b-w8a8", "0.23.0", [0, 1, 2]),
    ],
)
def test_only_nz_modes_that_differ_run(plan, model, release, modes):
    _, planned = plan(f"model: {model}, nz: [0, 1, 2]", release)
    assert [case.nz for case in planned.cases] == modes


def test_310p_runs_only_what_it_has(plan):
    axes = (
        "model: [qwen3-8b, deepseek-v2-lite], graph: [eager, acl, acl_decode], sleep: [0, 1], nz: [0, 1, 2]"
    )
    _, planned = plan(axes, soc="310p", more="serve: {dtype: half}")
    ids = {case.id for case in planned.cases}
    assert ids == {"qwen3_8b-eager-sleep0-nz1", "qwen3_8b-acl_decode-sleep0-nz1"}


def test_sleep_with_nz_expects_a_refusal(plan):
    _, planned = plan("model: qwen3-8b, sleep: [1, 2], nz: [0, 1]")
    assert [case.id for case in planned.cases if case.nz] == ["qwen3_8b-sleep1-nz1-refused"]


def test_ge_spreads_experts_only_where_it_needs_no_all_to_all(plan):
    axes = """model: [bf16, w8a8], parallel: [tp2_ep, dp2_tp8_ep], graph: ge,
        dispatch: {default: {}, allgather: {env: {VLLM_ENABLE_FUSED_EXPERTS_ALLGATHER_EP: 1}}}"""
    models = "models: {bf16: {source: a/b, experts: 256}, w8a8: {like: bf16, quantization: w8a8}}"
    _, planned = plan(axes, "0.11.0", more=models)
    assert [case.id for case in planned.cases] == [
        "bf16-dp2_tp8_ep-ge-default",
        "w8a8-dp2_tp8_ep-ge-allgather",
        "w8a8-dp2_tp8_ep-ge-default",
        "w8a8-tp2_ep-ge-allgather",
    ]
