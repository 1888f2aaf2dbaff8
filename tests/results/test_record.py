import json
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.results.record import CASE_FILE_NAME, FORMAT, case_folder, load_run
from tests.results.runs import result, run_of

STORED = Path(__file__).with_name("format-1")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_record_of_format_1_opens_whole():
    assert holds(load_run(STORED).model_dump(mode="json"), json.loads((STORED / "results.json").read_text()))


def test_a_record_from_a_later_release_is_refused(tmp_path):
    run_of(format=FORMAT + 1).save(tmp_path)
    with pytest.raises(HarnessError, match=f"has format {FORMAT + 1}"):
        load_run(tmp_path)


def test_an_empty_file_of_a_case_does_not_lose_the_run(tmp_path):
    run_of(result("failed"), ended=None).save(tmp_path)
    (folder := case_folder(tmp_path, "m")).mkdir(parents=True)
    (folder / CASE_FILE_NAME).touch()
    assert [case.outcome for case in load_run(tmp_path).cases] == ["failed"]


def test_a_killed_run_is_read_with_what_its_cases_saved_last(tmp_path):
    run_of(result("skipped"), ended=None).save(tmp_path)
    (folder := case_folder(tmp_path, "m")).mkdir(parents=True)
    (folder / CASE_FILE_NAME).write_text(result("failed").model_dump_json())
    assert [case.outcome for case in load_run(tmp_path).cases] == ["failed"]
