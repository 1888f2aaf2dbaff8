"""Generating the tiny models, with a script in place of the one that needs torch."""

import sys
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.models import generated

SCRIPT = """
import os, sys
if __name__ == "__main__":
    assert "PYTHONPATH" not in os.environ
    os.makedirs(sys.argv[1] + "/qwen3")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(generated, "_GENERATOR", tmp_path / "generator.py")
    return tmp_path / "generator.py"


def test_the_models_are_generated_once(script):
    script.write_text(SCRIPT)
    shown = []
    for _ in range(2):
        assert generated.generated_model("qwen3", Path(sys.executable), shown.append).is_dir()
    assert shown == ["generating the tiny models"]


def test_a_failure_names_the_interpreter_and_its_error(script):
    script.write_text("import no_torch")
    with pytest.raises(HarnessError, match=r"tiny models with .*python.*No module named 'no_torch'"):
        generated.generated_model("qwen3", Path(sys.executable), print)
