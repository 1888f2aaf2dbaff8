import codecs
import json

import pytest
from packaging.version import Version

from harness.errors import HarnessError, InputError
from harness.files import SHIPPED
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices, read_matrix

CLEAN = """\
backend: ascend
axes:
  model: [tiny-qwen]
  parallel: [dp2_tp2]
  graph: [acl_decode]
  sleep: [0]
  nz: [2]
cover: {pr: each, nightly: 2}
serve: {max-model-len: 4096, enable-prefix-caching: false, speculative-config: {method: mtp}}
env: {HCCL_BUFFSIZE: 1024}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "m.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_matrix(path)

    return read


def first_case(matrix):
    return Case(matrix, {axis: values[0] for axis, values in matrix.axes.items()})


def meaning(matrix):
    case = first_case(matrix)
    return case.id, case.serve, case.env, matrix.cover


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[", "").replace("]", ""),
        CLEAN.replace("[2]", '["2"]').replace("4096", '"4096"').replace("1024", '"1024"'),
        CLEAN.replace("backend: ascend", "Backend: Ascend").replace("tiny-qwen", "Tiny_Qwen"),
        CLEAN.replace("dp2_tp2", "TP2-DP2").replace("graph: [acl_decode]", "GRAPH: [ACL-Decode]"),
        CLEAN.replace("sleep: [0]", "sleep: no"),
        CLEAN.replace("false", "off").replace("max-model-len", "--max_model_len"),
        CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true"),
        CLEAN.replace("{method: mtp}", """'{"method": "mtp"}'"""),
        CLEAN.replace("speculative-config: {method: mtp}", "speculative-config.method: mtp"),
        CLEAN + "exclude:\ninclude:\n",
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    assert content != CLEAN
    assert meaning(read(content)) == meaning(read(CLEAN))
    assert first_case(read(CLEAN)).id == "tiny_qwen-dp2_tp2-acl_decode-sleep0-nz2"


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (CLEAN + "exlude: []", 11, "unknown key 'exlude'. Did you mean 'exclude'?"),
        (CLEAN + "env: {}", 11, "duplicate key 'env'. Merge it with the one on line 10"),
        (CLEAN + "ENV: {}", 11, "'ENV' repeats 'env'"),
        (CLEAN.replace("tiny-qwen", "tiny-qwem"), 3, "unknown model 'tiny-qwem'. Did you mean 'tiny-qwen'?"),
        (CLEAN.replace("parallel", "paralel"), 4, "Did you mean 'parallel'?"),
        (CLEAN.replace("dp2_tp2", "tp2_tp4"), 4, "'tp2_tp4' is not a layout"),
        (CLEAN.replace("[acl_decode]", "\n    - acl\n    - eagre"), 7, "Did you mean 'eager'?"),
        (CLEAN.replace("[2]", "on"), 7, "'on' does not say which nz level"),
        (CLEAN.replace("[0]", "[0, off]"), 6, "'off' repeats '0'"),
        (CLEAN.replace("[0]", "[]"), 6, "1 to 1,000 values"),
        (CLEAN.replace("each", "eahc"), 8, "Did you mean 'each'?"),
        (CLEAN + "exclude:\n- {graph: ge}", 12, "the `graph` axis has no value 'ge'"),
        (CLEAN + "exclude:\n- {grpah: acl}", 12, "Did you mean 'graph'?"),
        (CLEAN + "exclude:\n- {why: slow}", 12, "names no axis value"),
        (CLEAN.replace("max-model-len", "tensor_parallel_size"), 9, "is set by the `parallel` axis"),
        (CLEAN + "additional_config:\n  weight_nz_mode: 1", 12, "is set by the `nz` axis"),
        (CLEAN + "releases: newest", 11, "not a version range"),
        (CLEAN + "models:\n  mine: {family: x}", 12, "give `source`"),
        (CLEAN + "models:\n  mine:\n    source: a/b\n    heads: many", 14, "heads: expected a valid integer"),
        (CLEAN.replace("  nz", "\tnz"), 7, "Indent with spaces, not tabs"),
        ("```yaml\n" + CLEAN, 1, "found character '`'"),
        (CLEAN + "---\n" + CLEAN, 11, "found another document"),
        ("[" * 900 + "]" * 900, 1, "nested more than 40 levels"),
        (CLEAN.replace("  model: [tiny-qwen]\n", ""), 2, "the `model` axis is required"),
        (CLEAN.replace("len: 4096", "len:4096"), 9, "'max-model-len:4096' has no value"),
        (CLEAN.replace("SIZE: ", "SIZE\uff1a"), 10, "Replace the fullwidth colon"),
        (CLEAN.replace("1024", "\u201c1024\u201d"), 10, "Replace the left double quotation mark"),
        (CLEAN.replace("backend: ", "backend:\u00a0"), 2, "Replace the no-break space"),
        (CLEAN + "releases: >=0.13", 11, "Put quotes around a value that starts with '>'"),
        (CLEAN + "releases: [>=0.13]", 11, "Put quotes around a value that starts with '>'"),
        (CLEAN + "releases: !=0.13", 11, "Put quotes around a value that starts with '!'"),
        (CLEAN + "releases: []", 11, "not a version range"),
        (CLEAN + "releases: ['<0.12', '>=0.20']", 11, "Join alternatives with `or`"),
        (CLEAN + "releases: [0.23.0, '>=0.13']", 11, "Join alternatives with `or`"),
        (CLEAN + "additional_config:\n  a: 1024 \uff03 \u6ce8\u91ca", 12, "the fullwidth number sign"),
        (CLEAN + "additional_config:\n  a: 1024\uff03\u6ce8\u91ca", 12, "the fullwidth number sign"),
        (CLEAN + "additional_config:\n  a: [4\uff0c16\uff0c32]", 12, "the fullwidth comma"),
        (CLEAN + "additional_config:\n  a: [\u7532\u3001\u4e59]", 12, "the ideographic comma"),
        (CLEAN.replace("1024", "0\uff0c 1\uff0c 2"), 10, "the fullwidth comma"),
        (CLEAN + "additional_config:\n  block: {size:4}", 12, "'size:4' has no value"),
        (CLEAN.replace("tiny-qwen", "tiny-qwen-\u5fae\u8c03"), 3, "unknown model"),
        (CLEAN.replace("tiny-qwen", "tiny-qwen+"), 3, "unknown model"),
        (CLEAN + "models:\n  qwen3.8b: {source: a/b}", 12, "would both be qwen3_8b in a case ID"),
        (CLEAN + "models:\n  ++: {source: a/b}", 12, "needs a letter or a digit"),
        (CLEAN + "name: ++", 11, "cannot end a case ID"),
        ("", 1, "'backend' is required"),
        (CLEAN.encode() + "# café".encode("cp1252"), 1, "Save it as UTF-8"),
    ],
    ids=lambda _: "",
)
def test_a_mistake_is_one_error_with_its_line(read, content, line, words):
    with pytest.raises(InputError) as raised:
        read(content)
    assert f"m.yaml:{line}: " in str(raised.value)
    assert words in str(raised.value)


@pytest.mark.parametrize("link", ["[*a{0}, *a{0}, *a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}, *a{0}, *a{0}]}}"])
def test_an_alias_bomb_is_refused(read, link):
    levels = "".join(f"a{n + 1}: &a{n + 1} {link.format(n)}\n" for n in range(25))
    with pytest.raises(InputError, match="limit of 200,000 values"):
        read("a0: &a0 {x: 1}\n" + levels)


def test_an_alias_that_contains_itself_is_refused(read):
    with pytest.raises(InputError, match="contains itself"):
        read("a: &a [*a]")


def test_a_product_past_the_limit_is_refused(read):
    axes = "".join(f"  x{n}: {{a: {{}}, b: {{env: {{X{n}: 1}}}}}}\n" for n in range(60))
    with pytest.raises(InputError, match="the limit is 1,000,000"):
        read(f"backend: cpu\naxes:\n  model: tiny-qwen\n{axes}")


def test_settings_merge_deeply_from_matrix_to_model_to_value(read):
    case = first_case(
        read("""
backend: ascend
additional_config: {a: {x: 1, y: 1, z: 1}, flag: off, text: "2"}
env: {VERSION: 3.10, GONE: 1, WORD: True}
models:
  mine: {source: org/mine, additional_config: {a: {y: 2, z: 2}}}
axes:
  comm:
    aiv: {additional_config: {a: {z: 3}}, env: {GONE: null}}
  model: mine
""")
    )
    assert case.id == "mine-aiv"
    assert case.additional_config == {"a": {"x": 1, "y": 2, "z": 3}, "flag": False, "text": "2"}
    assert case.env == {"VERSION": "3.10", "WORD": "True"}


def test_a_folder_beside_the_matrix_states_its_own_facts(read, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text(json.dumps({"num_attention_heads": 9}))
    (tmp_path / "models.yaml").write_text("models: {llama3-mine: {source: weights}}")
    model = first_case(read("backend: cpu\naxes: {model: llama3-mine}")).model
    assert (model.source, model.heads, model.family) == (str(tmp_path / "weights"), 9, "llama")


@pytest.mark.parametrize(
    ("config", "entry", "dtype"),
    [
        ({"torch_dtype": "float16"}, "", "float16"),
        ({"dtype": "float16"}, "", "float16"),
        ({"dtype": "float32"}, "", "bfloat16"),
        ({"dtype": "float16"}, "dtype: float32", "float32"),
    ],
)
def test_a_folder_runs_in_the_dtype_that_vllm_would_choose(read, tmp_path, config, entry, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    matrix = read(f"backend: cpu\naxes: {{model: mine}}\nmodels: {{mine: {{source: ./, {entry}}}}}")
    assert first_case(matrix).dtype == dtype


def test_a_model_takes_what_it_leaves_out_from_the_one_it_is_like(read, tmp_path):
    (tmp_path / "models.yaml").write_text(
        "models:\n  qwen3-8b: {like: Qwen3-8B, source: ./copy, serve: {seed: 1, max-num-seqs: 4}}"
    )
    own = "models: {mine: {like: qwen3-8b, layers: 2, serve: {seed: 2}}}"
    case = first_case(read(f"backend: ascend\naxes: {{model: mine}}\n{own}"))
    model, value = case.model, case.values["model"]

    assert (model.source, model.heads, model.layers) == (str(tmp_path / "copy"), 32, 2)
    assert case.serve == {"seed": 2, "max-num-seqs": 4}
    assert model.tasks[0].published
    assert value.layer_with("tasks").document.path == SHIPPED / "matrices/models.yaml"


def test_your_catalog_applies_to_the_packaged_matrices(tmp_path, monkeypatch):
    (tmp_path / "matrices").mkdir()
    (tmp_path / "matrices/models.yaml").write_text("models: {tiny-qwen: {like: tiny-qwen, heads: 2}}")
    monkeypatch.chdir(tmp_path)
    models = {value.id_part: value.parsed for matrix in load_matrices(None) for value in matrix.axes["model"]}
    assert models["tiny_qwen"].heads == 2


def test_a_source_replaces_generated_weights_and_an_unknown_likeness_is_an_error(read):
    matrix = "backend: cpu\naxes: {model: mine}\nmodels:\n  mine: {like: %s, source: org/model}"
    assert first_case(read(matrix % "tiny-qwen")).model.generated is None
    with pytest.raises(InputError, match=r"m.yaml:4: no model 'tiny-qwn' .* Did you mean 'tiny-qwen'"):
        read(matrix % "tiny-qwn")


def test_a_folder_without_matrices_is_an_error(tmp_path):
    (tmp_path / "._a.yaml").write_bytes(b"\0")
    with pytest.raises(HarnessError, match="no matrix"):
        load_matrices([tmp_path])


def test_matrices_behind_links_are_read_or_reported(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/m.yaml").write_text(CLEAN)
    (folder := tmp_path / "matrices").mkdir()
    (folder / "shared").symlink_to(tmp_path / "elsewhere")
    assert [matrix.path.name for matrix in load_matrices([folder])] == ["m.yaml"]
    (folder / "gone.yaml").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"gone\.yaml:1: cannot be read"):
        load_matrices([folder])


@pytest.mark.parametrize(
    "why",
    [
        "\u592a\u6162\uff0c\u4e0d\u8dd1\uff08\u89c1\uff03 12\uff09",
        "it\u2019s far too slow",
        "far\u00a0too\u00a0slow",
        "'4\uff0c16'",
    ],
)
def test_a_sentence_or_a_quoted_value_keeps_its_punctuation(read, why):
    (exclude,) = read(f"{CLEAN}exclude:\n- graph: acl_decode\n  why: {why}").excludes
    assert exclude.why == why.strip("'")


@pytest.mark.parametrize(
    ("written", "matching"),
    [
        ("[0.18.0, 0.23.0]", "0.18.0 0.23.0.post1"),
        ("0.18.0, v0.23.0", "0.18.0 0.23.0.post1"),
        ("0.20", "0.20.2rc1"),
        ("'<=0.20'", "0.11.0 0.18.0 0.20.2rc1"),
        ("'>0.20'", "0.23.0.post1"),
        ("'!=0.20'", "0.11.0 0.18.0 0.23.0.post1"),
        ("['>=0.13', '<0.20']", "0.18.0"),
        ("0.11.0 or >=0.20,<0.21", "0.11.0 0.20.2rc1"),
        ("'>0.20.2rc0,<0.20.2rc2'", "0.20.2rc1"),
    ],
)
def test_releases_match_what_they_name(read, written, matching):
    settings = read(f"{CLEAN}releases: {written}").layer.settings
    releases = ("0.11.0", "0.18.0", "0.20.2rc1", "0.23.0.post1")
    assert [name for name in releases if not settings.rules_out(Version(name), None)] == matching.split()


@pytest.mark.parametrize(
    ("config", "experts"),
    [
        ({"num_attention_heads": 8}, 0),
        ({"num_attention_heads": 8, "num_experts": None, "enable_moe_block": False}, 0),
        ({"text_config": {"num_attention_heads": 8}}, 0),
        ({"text_config": {"num_attention_heads": 8, "num_experts": 4}}, 4),
        ({"num_attention_heads": 8, "moe_num_experts": 64}, 64),
        ({"num_attention_heads": 8, "ffn_config": {"moe_num_experts": 16}}, None),
        ({"num_attention_heads": 8, "model_type": "qwen3_moe"}, None),
        ({}, None),
    ],
)
def test_a_folder_is_dense_only_if_nothing_in_its_config_speaks_of_experts(read, tmp_path, config, experts):
    (tmp_path / "config.json").write_text(json.dumps(config))
    matrix = read("backend: cpu\naxes: {model: mine}\nmodels: {mine: {source: ./}}")
    assert first_case(matrix).model.experts == experts
