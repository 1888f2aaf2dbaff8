"""Gives each launch to a release's own parser and config classes, and writes what they refuse.

A script like tests/contract/replay.py, whose parts it uses. The checkpoints are not at hand, so a launch
passes if the release takes it for any of a few kinds of model.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import replay
import stubs

STAND_INS = {"qwen3_moe": False, "deepseek_v3": True, "kimi_k31": True}  # model type -> whether it has MLA


def refusal(parser, argv):
    from vllm_ascend import ascend_config

    try:
        args, unknown = parser.parse_known_args(argv)
    except SystemExit:
        return "the parser refuses a value"
    if unknown:
        return f"unknown options: {unknown}"
    problem = None
    for model_type, mla in STAND_INS.items():
        config = replay.vllm_config_of(args)
        config.kv_transfer_config = args.kv_transfer_config
        config.model_config.configure_mock(is_deepseek_mla=mla, use_mla=mla)
        config.model_config.hf_config.model_type = model_type
        config.model_config.get_total_num_kv_heads.return_value = 4
        ascend_config.clear_ascend_config()
        try:
            ascend_config.init_ascend_config(config)
            return None
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    return problem


def main(launches, answers):
    stubs.install()
    os.environ["VLLM_PLUGINS"] = ""
    parser = replay.serve_parser()
    parser.allow_abbrev = True  # as in `vllm serve`
    # The config asks this module about the model, and it would import vLLM's whole GPU worker.
    sys.modules["vllm_ascend.patch.worker.patch_qwen3_5"] = mock.Mock(enable_dense_sp=lambda *_, **__: False)
    replay.pretend_built_for_a2()
    results = []
    for launch in json.loads(launches.read_text()):
        with mock.patch.dict(os.environ, launch["env"]):
            results.append(refusal(parser, launch["argv"][2:]))
    answers.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
