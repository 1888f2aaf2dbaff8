import pytest

from harness.documents import OneLine, read_document, typed, yaml_text
from harness.errors import InputError

TEXTS = ["on", "1e3", "3.10", "Null", "~", "", "a: b", "?x", "a,b", "a\uff0cb", "two\nlines", " a\n\n", "#"]


def test_written_data_reads_back_the_same(tmp_path):
    values = [*TEXTS, 2, 1e-05, True, None]
    file = tmp_path / "a.yaml"
    file.write_text(yaml_text({"block": values, "line": OneLine(values)}), encoding="utf-8")
    assert typed(read_document(file).data) == {"block": values, "line": values}


def test_the_caller_sets_the_limit_on_size(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("key: value")
    with pytest.raises(InputError, match="limit of 5 bytes"):
        read_document(file, max_bytes=5)
