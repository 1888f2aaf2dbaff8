"""A worker's report, for tests that change one part of it."""

from harness.engines.evidence import Evidence

LIMITS = {
    "max_model_len": 256,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 128,
    "block_size": 16,
    "prefix_caching": False,
    "capture_sizes": [],
}
ALONE = {"rank": 0, "size": 1}
REPORT = {
    "pid": 1,
    "tp": ALONE,
    "pp": ALONE,
    "dp": ALONE,
    "experts": None,
    "compiled_models": 0,
    "dtype": "bfloat16",
    "limits": LIMITS,
    "dp_rank": 0,
    "rank": 0,
}


def evidence(**changes):
    return Evidence.parse(REPORT | changes)
