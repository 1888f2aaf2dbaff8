import textwrap

import pytest

from harness.errors import HarnessError
from harness.lint.settings.scan import known_settings, scan


@pytest.fixture
def package(tmp_path):
    def write(name="vllm_ascend", **files):
        for file, text in files.items():
            path = tmp_path / name / f"{file.replace('__', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


def names(known, section):
    return {".".join(keys[1:]) for keys in known if keys[0] == section}


@pytest.mark.parametrize(
    "code",
    [
        "config.additional_config.get('live', 1)",
        "additional_config['live']",
        "'live' in additional_config",
        "extra = getattr(config, 'additional_config', None) or {}\nextra.pop('live')",
        "extra = dict(additional_config) if additional_config else {}\nother = extra\nother.get('live')",
        "KEY = 'live'\nadditional_config.get(KEY)",
        "for key in ('live',):\n    additional_config.get(key)",
        "def read(mapping, key):\n    return mapping[key]\nread(additional_config, 'live')",
        "class AscendConfig:\n    live: bool = True\n    _own: int = 0\nAscendConfig(**additional_config)",
    ],
)
def test_each_way_to_read_a_key(package, code):
    noise = "\nadditional_config['written'] = 1\nforeign.get('key')\n# additional_config['old']"
    assert names(scan(package(utils=code + noise)), "additional_config") == {"live"}


def test_a_key_that_is_only_refused_or_filtered_out_is_not_read(package):
    source = """
        class AscendConfig:
            live: bool
            injected: int
            derived: Derived

        class Derived:
            size: int

        if "gone" in additional_config or (strict and "live" in additional_config):
            raise ValueError("use something else")
        if "required" not in additional_config:
            raise ValueError("it is required")
        OWN = {"injected", "derived"}
        given = {key: value for key, value in additional_config.items() if key not in OWN}
        AscendConfig(injected=additional_config.get("injected"), **given)
    """
    assert names(scan(package(ascend_config=source)), "additional_config") == {"live", "injected", "required"}


def test_keys_are_found_at_their_level(package):
    source = """
        class AscendConfig:
            typed: Typed | None = None

            def __init__(self, additional_config):
                Looked(additional_config.get("looked", {}))
                Spread(**additional_config.get("spread", {}))
                Defaults.parse(additional_config.get("defaults"))
                Anything(additional_config.get("anything"))
                elsewhere(additional_config.get("opaque"))

        class Typed:
            mode: Literal["fast"]

        class Looked:
            def __init__(self, block):
                self.size = block.get("size")

        class Spread:
            def __init__(self, fuse=True, **others):
                others.get("late")

        class Defaults:
            _defaults = {"interval": 1}

        class Anything:
            def __init__(self, block):
                setattr(self, block.get("enabled"), 1)
    """
    assert names(scan(package(ascend_config=source)), "additional_config") == {
        *("typed", "typed.mode", "looked", "looked.size", "spread", "spread.fuse", "spread.late"),
        *("defaults", "defaults.interval", "anything", "anything.enabled", "anything.*", "opaque"),
    }


@pytest.mark.parametrize(("name", "unused"), [("vllm_ascend", set()), ("vllm", {"VLLM_UNUSED"})])
def test_a_variable_that_is_only_declared_is_dead_unless_plugins_may_read_it(package, name, unused):
    table = """
        variables = {
            "VLLM_USED": lambda: os.getenv("VLLM_USED") or os.getenv("VLLM_ALIAS"),
            "VLLM_UNUSED": lambda: os.getenv("VLLM_UNUSED"),
        }
    """
    code = "envs.VLLM_USED, os.environ['VLLM_DIRECT']  # VLLM_GONE\nwarn('Do not set VLLM_OLD')"
    found = names(scan(package(name, envs=table, worker=code)), "env")
    assert found == {"VLLM_USED", "VLLM_ALIAS", "VLLM_DIRECT"} | unused


def test_serve_options(package):
    folder = package(
        "vllm",
        engine__arg_utils="group.add_argument('--seed', '-s')",
        entrypoints__cli_args="class FrontendArgs:\n    root_path: str\nparser.add_argument(name)",
        benchmarks__serve="parser.add_argument('--num-prompts')",
    )
    assert names(scan(folder), "serve") == {"seed", "root-path"}


def test_the_remembered_answer_follows_an_edit_and_survives_damage(package, tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    assert known_settings(package(a="'VLLM_OLD'")) == {("env", "VLLM_OLD")}
    folder = package(a="'VLLM_NEWER'")
    assert known_settings(folder) == known_settings(folder) == {("env", "VLLM_NEWER")}
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text("[[")
    assert known_settings(folder) == {("env", "VLLM_NEWER")}


def test_a_checkout_that_does_not_parse_is_named(package):
    with pytest.raises(HarnessError, match=r"cannot be read.*utils.py, line 2"):
        scan(package(utils="additional_config\n<<<<<<< HEAD"))
