"""A run's record as JUnit XML. It has a failure or an error exactly when the verdict is red."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.files import write_atomically
from harness.results.record import CaseResult, Run
from harness.results.verdict import RED, case_verdict, check_state, run_verdict

_TAGS = {"passed": "", "failed": "failure", "error": "error", "skipped": "skipped", "waived": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(run: Run, path: Path) -> None:
    """Write a test case for each check, and for whatever else the verdict names."""
    verdict = run_verdict(run)
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="npu-matrix")
    SubElement(SubElement(suite, "properties"), "property", name="verdict", value=verdict.line)
    for case in run.cases:
        suite.extend(_tests_of(case))
    errors = list(verdict.errors)
    if run.ended is None:
        errors.append("The run was cut short, so it may lack checks.")
    if not (verdict.green or errors or any(state in RED for state in verdict.counts)):
        errors.append(verdict.headline)
    if errors:
        suite.append(_test("npu-matrix", "run", "error", "\n".join(errors)))
    suite.set("tests", str(len(suite.findall("testcase"))))
    suite.set("time", f"{(run.ended or run.started) - run.started:.1f}")
    for count, tag in _COUNTS.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    write_atomically(path, _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode")))


def _tests_of(case: CaseResult) -> Iterator[Element]:
    for check in case.checks:
        state = check_state(check)
        text = f"{check.message}\n\nReproduce: {case.reproduce}"
        if state == "waived":
            text = f"Waived: {check.waiver}\n{text}"
        yield _test(case.id, f"{check.name}[{case.id}]", _TAGS[state], text, check.seconds)
    verdict = case_verdict(case)
    if verdict.red and not any(check_state(check) in RED for check in case.checks):
        yield _test(case.id, f"case[{case.id}]", "error", "The case did not finish.")
    elif verdict.not_judged and not verdict.red:
        text = f"Not judged in full: {'; '.join(verdict.not_judged)}"
        yield _test(case.id, f"case[{case.id}]", "skipped", text)


def _test(group: str, name: str, tag: str, text: str, seconds: float = 0.0) -> Element:
    element = Element("testcase", classname=group, name=name, time=f"{seconds:.2f}")
    if tag:
        SubElement(element, tag, message=text.partition("\n")[0]).text = text
    return element
