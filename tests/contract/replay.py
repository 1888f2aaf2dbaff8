"""Runs a release's own argument parser, config class and NZ policy on launches, with no NPU and no torch.

A script, since each release needs a process of its own. It reads the launches from the file named first,
and writes what the release made of each to the second.
"""

import ast
import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import stubs

DTYPES = ("float32", "float16", "bfloat16", "int8")


def serve_parser():
    import vllm.platforms

    class Npu(vllm.platforms.Platform):
        _enum = vllm.platforms.PlatformEnum.OOT
        device_type = "npu"

    vllm.platforms._current_platform = Npu()
    entrypoints = Path(vllm.__file__).with_name("entrypoints")
    file = next(
        file for file in entrypoints.glob("*/cli_args.py") if "def make_arg_parser" in file.read_text()
    )
    cli_args = importlib.import_module(f"vllm.entrypoints.{file.parent.name}.cli_args")
    return cli_args.make_arg_parser(cli_args.FlexibleArgumentParser(allow_abbrev=False))


def pretend_built_for_a2():
    import vllm_ascend

    vllm_ascend._build_info = SimpleNamespace(__device_type__="A2", __soc_version__="ASCEND910B1")


def vllm_config_of(args):
    """The real defaults under the parsed options, but for the model, which is not at hand."""
    from vllm import config

    def part(kind, **more):
        fields = {name: getattr(args, name) for name in kind.__dataclass_fields__ if hasattr(args, name)}
        made = object.__new__(kind)
        vars(made).update(fields | more)
        return made

    model = mock.MagicMock(enforce_eager=args.enforce_eager, is_deepseek_mla=False, use_mla=False)
    model.hf_config = model.hf_text_config = SimpleNamespace(model_type="qwen3_moe", num_key_value_heads=4)
    model.get_total_num_kv_heads.return_value = 4
    return mock.MagicMock(
        additional_config=args.additional_config,
        compilation_config=args.compilation_config,
        parallel_config=part(config.ParallelConfig),
        scheduler_config=part(config.SchedulerConfig, max_num_batched_tokens=4096),
        cache_config=part(config.CacheConfig, block_size=128),
        model_config=model,
        speculative_config=None,
        kv_transfer_config=args.kv_transfer_config,
        lora_config=None,
    )


def converts(dtype, vllm_config):
    import torch
    from vllm_ascend import utils

    weight = SimpleNamespace(dtype=getattr(torch, dtype), is_meta=False, ndim=2, shape=(64, 64))
    if hasattr(utils, "maybe_trans_nz"):
        return utils.maybe_trans_nz(weight) is not weight
    if utils.is_enable_nz.__code__.co_argcount:
        utils._ENABLE_NZ = None
        return bool(utils.is_enable_nz(weight.dtype, vllm_config))
    return bool(utils.is_enable_nz()) and dtype != "float32"  # ops/linear.py asks only for 16-bit weights


def transfer(vllm_config):
    """The role, and both roles' DP and TP sizes as the default connector reads them."""
    import vllm_ascend
    from vllm_ascend import utils

    config = vllm_config.kv_transfer_config
    if config is None:
        return None
    if hasattr(utils, "check_kv_extra_config"):
        utils.check_kv_extra_config(vllm_config)
    [file] = Path(vllm_ascend.__file__).parent.glob("distributed/**/mooncake_connector.py")
    # Only this method of it can run without a device.
    [method] = [
        node
        for node in ast.walk(ast.parse(file.read_text()))
        if getattr(node, "name", "") == "_get_prefill_decode_size"
    ]
    scope = {"VllmConfig": None, "Any": None}
    exec(ast.unparse(method), scope)
    read = SimpleNamespace()
    scope[method.name](read, vllm_config)
    return {
        "role": "prefill" if config.is_kv_producer else "decode",
        "prefill": [read._prefill_dp_size, read._prefill_tp_size],
        "decode": [read._decode_dp_size, read._decode_tp_size],
    }


def replay(parser, argv):
    from npu_matrix_engine import ascend
    from vllm_ascend import ascend_config

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        return {"refused": unknown}
    vllm_config = vllm_config_of(args)
    ascend_config.clear_ascend_config()
    config = ascend_config.init_ascend_config(vllm_config)
    mode = args.compilation_config.cudagraph_mode
    return {
        "layout": [
            args.data_parallel_size,
            args.tensor_parallel_size,
            args.pipeline_parallel_size,
            args.enable_expert_parallel,
        ],
        "transfer": transfer(vllm_config),
        "sleep": args.enable_sleep_mode,
        "graph_mode": "NONE" if args.enforce_eager or mode is None else mode.name,
        "ge": hasattr(config, "torchair_graph_config") and config.torchair_graph_config.enabled,
        "cpu_binding": config.enable_cpu_binding,
        "nz_mode": ascend._nz_mode(),
        "converts": {dtype: converts(dtype, vllm_config) for dtype in DTYPES},
    }


def main(launches, answers):
    stubs.install()
    os.environ["VLLM_PLUGINS"] = ""  # the plugin's platform class needs the driver
    parser = serve_parser()
    pretend_built_for_a2()
    results = []
    for launch in json.loads(launches.read_text()):
        with mock.patch.dict(os.environ, launch["env"]):
            results.append(replay(parser, launch["argv"]))
    answers.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
