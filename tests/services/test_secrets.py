import json

import pytest

from harness.cli.main import main
from harness.secrets import redact, redact_argv, scrub, scrub_nested


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hf_abcdefgh"),
        ("HF_TOKEN_READ", "hf_abcdefgh"),
        ("MODELSCOPE_TOKEN_2", "ms-81f3-77ab"),
        ("PGPASSWORD", "123456"),
        ("MYSQL_PWD", "p@ss/word"),
        ("OBS_SK", "Zx81Qm20"),
        ("OBS_AK", "Zx81Qm20"),
        ("AWS_ACCESS_KEY_ID", "Zx81Qm20"),
        ("API_TOKEN", "812345"),
        ("secretKey", "密码是一二三四"),
    ],
)
def test_a_secret_is_hidden(name, value):
    assert redact({name: value}) == {name: "***"}
    assert scrub(f"sent {value}.", {name: value}) == "sent ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_TOKEN", "131072"),
        ("MOE_TOKEN_DISPATCHER", "allgather"),
        ("TOKENIZERS_PARALLELISM", "disabled"),
        ("HF_TOKEN_PATH", "/run/hub/login"),
        ("ENABLE_FUSION_PASS", "matmul"),
        ("TASK_QUEUE", "deepest"),
        ("PWD", "/home/me"),
        ("OLDPWD", "/home/me"),
        ("eos_token", "<|im_end|>"),
        ("INDEX", "http://mirror:8080/simple/a@1"),
    ],
)
def test_a_setting_is_no_secret(name, value):
    assert redact({name: value}) == {name: value}
    assert scrub(f"set to {value}", {name: value}) == f"set to {value}"


@pytest.mark.parametrize("login", ["me:pw", "me:p@ss@word", "me:a/b#c", ":pw", "token", "me@corp:12@3"])
def test_the_whole_login_of_a_url_is_hidden(login):
    assert scrub(f"via http://{login}@proxy:80/a to b@c", {}) == "via http://***@proxy:80/a to b@c"


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxys_password_may_begin_like_a_port(scheme):
    assert redact({"https_proxy": f"{scheme}me:123/word@host"}) == {"https_proxy": f"{scheme}me:***@host"}


def test_a_secret_is_hidden_however_a_log_spells_it():
    env = {"A_SECRET": 'one"two\\3', "A_TOKEN": 'one"two\\3-more', "SSH_KEY": "first line\nsecond line"}
    env["https_proxy"] = "http://me:p%40ssword@proxy"
    text = f"{json.dumps(env['A_SECRET'])} {env['A_SECRET']!r} {env['A_TOKEN']} (pid 1) second line p@ssword"
    assert scrub(text, env) == "\"***\" '***' *** (pid 1) *** ***"


def test_a_nested_value_keeps_its_shape_and_its_numbers():
    value = {"limit": 131072, "said": [("is 131072", None)], 'a"bcdefg': True}
    clean = scrub_nested(value, {"PASSWORD": "131072", "HF_TOKEN": 'a"bcdefg'})
    assert clean == {"limit": 131072, "said": [("is ***", None)], "***": True}


def test_a_command_loses_the_secrets_of_its_options():
    argv = ["vllm", "--api-key", "k1", "k2", "--hf-token=abc", "--extra", '{"s3": {"secret_key": "abcdef"}}']
    shown = ["vllm", "--api-key", "***", "***", "--hf-token=***", "--extra", '{"s3": {"secret_key": "***"}}']
    assert redact_argv(argv, {}) == shown


def test_a_plan_shows_no_secret(standin_host, capsys):
    matrix = standin_host.write_matrix(
        "axes: {model: toy, graph: eager}\n"
        "serve: {otlp-traces-endpoint: 'http://me:hunter1@collector'}\n"
        "env: {PGPASSWORD: hunter2, HF_TOKEN_READ: hunter3, OBS_SK: hunter4, STORE: 's3://me:a@hunter5@b'}\n"
    )
    assert main(["plan", "--matrix", str(matrix), "--release", "0.23.0", "--soc", "a2", "--json"]) == 0
    printed = capsys.readouterr().out
    assert "http://***@collector" in printed
    assert "hunter" not in printed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("https_proxy", "me:hunter2hunter2@proxy.example:3128"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer hunter2hunter2,x=1"),
        ("WEIGHTS", "https://obs.example/a?Signature=hunter2hunter2&Expires=1"),
        ("OPENAI_KEY", "hunter2hunter2"),
        ("REDISCLI_AUTH", "hunter2hunter2"),
    ],
)
def test_a_secret_inside_a_value_is_hidden(name, value):
    assert "hunter2" not in redact({name: value})[name]


def test_a_secret_that_pytest_shortened_is_hidden():
    token = "hf_abcdefghijklmnopqrstuvwxyz0123456789"
    with pytest.raises(AssertionError) as failure:
        assert token == "other"
    assert "hf_abcdef" in str(failure.value)
    assert "hf_abcdef" not in scrub(str(failure.value), {"HF_TOKEN": token})
