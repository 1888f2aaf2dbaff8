"""What a launch means, read with PyYAML and argparse as upstream reads it, and with none of the importer."""

import argparse
import json
import shlex
import string

import yaml

# Where a server listens, and on which hosts and cards it runs.
PLACEMENT = {
    *("host", "port", "headless", "SERVER_PORT", "ASCEND_RT_VISIBLE_DEVICES"),
    *(f"data-parallel-{part}" for part in ("size-local", "start-rank", "address", "rpc-port")),
    *("nnodes", "node-rank", "master-addr", "master-port", "served-model-name"),
    *("kv-transfer-config.kv_port", "kv-transfer-config.engine_id", "DISAGGREGATED_PREFILL_PROXY_SCRIPT"),
    *("HCCL_IF_IP", "VLLM_HOST_IP", "HCCL_IF_BASE_PORT"),
    *("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"),
}
ROLES = ("prefill", "decode")
SIZES = [
    f"kv-transfer-config.kv_connector_extra_config.{role}.{kind}_size"
    for role in ROLES
    for kind in ("dp", "tp", "pp")
]
# What the harness adds to any launch whose matrix says nothing of it. docs/migration.md lists them.
ADDED = {
    *("worker-extension-cls", "api-server-count", "additional-config.enable_cpu_binding", *SIZES),
    # From the role's own VLLM_PP_LAYER_PARTITION.
    "kv-transfer-config.kv_connector_extra_config.prefill.pp_layer_partition",
    *("VLLM_SERVER_DEV_MODE", "VLLM_NO_USAGE_STATS", "VLLM_LOGGING_LEVEL", "VLLM_WORKER_MULTIPROC_METHOD"),
    *("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TORCHAIR_CACHE_HOME"),
    "GLOO_SOCKET_IFNAME",
}
# Saying one of these is the same as saying nothing.
ENGINE_DEFAULTS = {
    **{f"{kind}-parallel-size": "1" for kind in ("tensor", "pipeline", "data", "prefill-context")},
    **{size: "1" for size in SIZES if size.endswith("pp_size")},
    **dict.fromkeys(("enforce-eager", "trust-remote-code", "enable-expert-parallel"), "false"),
    "dtype": '"auto"',
    "nz": "1",
    "additional-config.torchair_graph_config.enabled": "false",
}


class Loader(yaml.SafeLoader):
    def flatten_mapping(self, node):
        """Upstream's files repeat `<<` to merge twice. PyYAML 6.0.5 keeps only the last of equal keys."""
        for position, (key, _) in enumerate(node.value):
            if key.value == "<<":
                key.value += str(position)
        super().flatten_mapping(node)


def upstream_launches(path):
    """Each case's name, with the command and environment of each role. Of several nodes, the first."""
    file = yaml.load(path.read_bytes(), Loader)
    if "test_cases" in file:
        for case in file["test_cases"]:
            if "pd_server_cmds" in case:
                commands = zip(ROLES, case["pd_server_cmds"], case["pd_server_envs"], strict=True)
                yield (
                    case["name"],
                    {role: _launch(words, case["envs"] | env) for role, words, env in commands},
                )
                continue
            words = case.get("server_cmd", []) + case.get("server_cmd_extra", [])
            yield case["name"], {"main": _launch([case["model"], *words], case["envs"])}
    elif "deployment" in file:
        roles = file.get("disaggregated_prefill", {})
        first = {"main": 0}
        if roles.get("enabled"):
            first = {"prefill": roles["prefiller_host_index"][0], "decode": roles["decoder_host_index"][0]}
        yield file["test_name"], {role: _internal(file, node) for role, node in first.items()}
    elif "templates" in file:
        groups = file["routing"]["groups"]
        first = {"prefill": groups["prefiller"][0], "decode": groups["decoder"][0]}
        yield file["test_name"], {role: _external(file, node) for role, node in first.items()}
    else:
        older = ("max_model_len", "gpu_memory_utilization", "tensor_parallel_size", "enable_expert_parallel")
        older += ("enforce_eager", "trust_remote_code", "quantization", "dtype")
        serve = {
            "max_model_len": 4096,
            **{key: file[key] for key in older if key in file},
            **file.get("serve", {}),
        }
        serve.pop("enable_thinking", None)  # shapes the prompt, not the server
        words = [f"--{key}={json.dumps(value)}" for key, value in serve.items()]
        yield file["model_name"], {"main": _launch([file["model_name"], *words], file.get("envs", {}))}


def _filled(text, names):
    return string.Template(str(text)).safe_substitute(names)


def _launch(words, env):
    return ["vllm", "serve", *(_filled(word, env) for word in words)], env


def _the_same_on_any_host(env):
    return {name: value for name, value in env.items() if "$" not in str(value)}


def _internal(file, node):
    env = file["deployment"][node].get("envs") or file["env_common"]
    words = shlex.split(file["deployment"][node]["server_cmd"])
    return _launch(words[words.index("serve") + 1 :], _the_same_on_any_host(env))


def _external(file, node):
    config, template = file["config"][node], file["templates"][node]
    names = {"CP_SIZE": 1, "PP_SIZE": 1, "MODEL": file["model"]}
    names |= {key.upper(): value for key, value in config.items() if key != "node_index"}
    env = {name: _filled(value, names) for name, value in template["envs"].items()}
    words = [_filled(word, names | {"DP_RANK": 0}) for word in template["server_cmd_template"]]
    return _launch([file["model"], *words], _the_same_on_any_host(env))


def meaning(argv, env):
    """A flat mapping in which spelling, order and repetition no longer show."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", nargs=3)
    for flag in {word.partition("=")[0].strip() for word in argv if word.startswith("--")}:
        name, dot, inner = flag[2:].partition(".")
        name = name.replace("_", "-") + dot + inner
        if name.startswith("no-"):
            parser.add_argument(flag, dest=name[3:], action="store_const", const=["false"])
        else:
            parser.add_argument(flag, dest=name, nargs="*")
    given = vars(parser.parse_args([word.strip() for word in argv]))
    flat = {name: str(value) for name, value in env.items()}
    for name, words in given.items():
        values = [_decoded(word) for word in words] or [True]
        flat |= _flattened(name, values if values[1:] else values[0])
    variable, key = flat.pop("VLLM_ASCEND_ENABLE_NZ", "1"), flat.pop("additional-config.weight_nz_mode", None)
    flat["nz"] = str(int(json.loads(key or variable)))
    if flat.get("additional-config.rl_config.enabled") == "true":  # it overrides the mode
        flat["nz"] = "0"
    if flat.get("enforce-eager") == "true":
        flat.pop("compilation-config.cudagraph_mode", None)
        flat.pop("additional-config.torchair_graph_config.enabled", None)
    if flat.get("data-parallel-size", "1") == "1":
        flat.pop("data-parallel-rank", None)
    if all(flat.get(f"{kind}-parallel-size", "1") == "1" for kind in ("tensor", "data", "prefill-context")):
        flat.pop("enable-expert-parallel", None)  # over a group of one
    return {
        name: value
        for name, value in flat.items()
        if name not in PLACEMENT and ENGINE_DEFAULTS.get(name) != value
    }


def differences(original, planned):
    """Each setting in which the two differ, with both values."""
    names = original.keys() | (planned.keys() - ADDED)
    return {
        name: (original.get(name), planned.get(name))
        for name in names
        if original.get(name) != planned.get(name)
    }


def _decoded(word):
    try:
        return json.loads(word)
    except ValueError:
        return word


def _flattened(name, value):
    if not isinstance(value, dict):
        return {name: json.dumps(value)}
    return {
        inner: leaf
        for key, item in value.items()
        for inner, leaf in _flattened(f"{name}.{key}", item).items()
    }
