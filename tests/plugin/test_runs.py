import shutil
from xml.etree import ElementTree

from harness.testing.host import write

SECRET = "hf_abcdefghijkl"

MATRIX = f"""
axes:
  model: toy
  kind:
    sound: {{}}
    wrong: {{env: {{HF_TOKEN: {SECRET}}}}}
    exits: {{env: {{STANDIN_FAULT: exit}}}}
"""

SUITE = """
import pytest

@pytest.mark.check(order=90)
def test_last(server, measured):
    measured["name"] = server.name

@pytest.mark.check(may_damage=True)
def test_answer(case, server, measured, progress):
    measured["name"] = server.name
    progress(f"the token is {case.env.get('HF_TOKEN')}")
    assert case.axes["kind"] == "sound", f"expected 4, saw {case.env['HF_TOKEN']}"

@pytest.mark.check(when=lambda case: case.sleep)
def test_for_no_case(server):
    raise NotImplementedError
"""


def test_a_run_launches_once_for_each_case_and_explains_what_went_wrong(standin_host):
    run = standin_host.pytest(MATRIX, "-n0", suite=SUITE)

    assert run.exit_code == 1
    assert run.outcomes == {"toy-sound": "passed", "toy-wrong": "failed", "toy-exits": "error"}
    servers = {id_: {check["measured"].get("name") for check in c["checks"]} for id_, c in run.cases.items()}
    assert (len(servers["toy-sound"]), len(servers["toy-wrong"])) == (1, 2)  # a damaged one is replaced
    assert [check["name"] for check in run.cases["toy-sound"]["checks"]] == ["test_answer", "test_last"]
    assert len(list((run.results / "cases/toy-exits").glob("server*.log"))) == 1
    assert "exited with code 0" in run.output
    assert "test_answer: expected 4, saw ***" in run.output
    assert "--case toy-wrong --matrix=matrices/matrix1.yaml" in run.output
    assert SECRET not in run.output + "".join(f.read_text() for f in run.results.rglob("*") if f.is_file())
    debug_log = (run.results / "debug.log").read_text()
    assert "toy-sound: main is ready at http://127.0.0.1:" in debug_log
    assert "toy-wrong: the token is ***" in debug_log
    junit = ElementTree.parse(run.results / "junit.xml").find("testsuite").attrib
    assert (junit["tests"], junit["failures"], junit["errors"]) == ("6", "1", "2")


def test_an_infrastructure_failure_is_retried_once(standin_host, tmp_path):
    (log := tmp_path / "port.log").write_text("OSError: [Errno 98] Address already in use\n")
    matrix = f"axes: {{model: toy}}\nenv: {{STANDIN_FAULT: crash, STANDIN_LOG: {log}}}"
    run = standin_host.pytest(matrix, suite="def test_up(server): assert server.name")

    assert run.outcomes == {"toy": "error"}
    assert run.cases["toy"]["retried_after"]["kind"] == "infrastructure"
    assert len(list((run.results / "cases/toy").glob("server*.log"))) == 2
    assert "retried once after" in run.output
    assert "[100%]" not in run.output


def test_a_download_in_another_dtype_than_planned_takes_no_card(standin_host):
    hub = standin_host.folder / "hub"
    snapshot = hub / "models--org--half/snapshots/abc"
    shutil.copytree(standin_host.folder / "models/toy", snapshot)
    (snapshot / "config.json").write_text('{"torch_dtype": "float16"}')
    write(snapshot / "tokenizer.json", "{}")
    write(hub / "models--org--half/refs/main", "abc")
    standin_host.env["HF_HUB_CACHE"] = str(hub)
    matrix = """\
        axes: {model: [unsaid, said]}
        models:
          unsaid: {source: org/half}
          said: {source: org/half, dtype: float16}
    """

    run = standin_host.pytest(matrix, "-n0", suite="def test_up(server): assert server.name")

    assert run.outcomes == {"unsaid": "error", "said": "passed"}
    assert run.cases["unsaid"]["cards"] == []
    assert "matrix1.yaml:3: org/half is a float16 checkpoint" in run.output


def test_a_crash_is_not_blamed_on_an_error_that_the_server_survived(standin_host):
    suite = r"""
        import psutil

        def test_refused(server):
            with server.log.open("a") as log:
                log.write("Traceback (most recent call last):\nValueError: a bad request\n")

        def test_crash(server):
            psutil.Process(server.tree.pid).send_signal(11)
            server.tree.ended.wait()
            server.get("/health")
    """
    run = standin_host.pytest("axes: {model: toy}", suite=suite)
    assert run.outcomes == {"toy": "failed"}
    assert "a bad request" not in run.cases["toy"]["cause"]["text"]
