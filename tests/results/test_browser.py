"""The page in Chromium, as a reader uses it."""

import shutil
from pathlib import Path

import pytest

from harness.diagnose.triage import triage
from tests.results.runs import CRASH, large_run, result, run_of, week

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")

MARKUP = "<img src=x onerror=\"document.title='ran'\"></pre><script>document.title='ran'</script>"
REAL_LOG = Path(__file__).parents[1] / "triage/logs/worker-killed.txt"
PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}
TOO_WIDE = """() => [...document.querySelectorAll("html, .card:not(#pairs *), .log span")]
    .filter((element) => element.scrollWidth > element.clientWidth + 1).map((element) => element.innerText)"""


@pytest.fixture(scope="module")
def browser():
    playwright.expect.set_options(timeout=60_000)  # the default of 5 s is too short for a busy host
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page()


def test_a_crash_leads_to_its_line_of_the_whole_log_after_the_run_is_gone(report, page, tmp_path):
    log = tmp_path / "runs/shard-0/cases/m/server.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(b"INFO an earlier line\n" * 5000 + REAL_LOG.read_bytes())
    cause = triage(log)
    shown = report(run_of(result("failed", fields={"cause": cause, "log": "cases/m/server.log"})))
    shutil.rmtree(tmp_path / "runs")
    moved = shown.path.parent.rename(tmp_path / "an artifact")
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        page.goto((moved / "index.html").as_uri())
        assert page.evaluate(TOO_WIDE) == []
        playwright.expect(page.locator("#failures .command").first).to_be_in_viewport()
        page.locator("#failures .button").click()
        playwright.expect(page.locator("mark")).to_be_in_viewport()
        assert cause.text in page.text_content("mark")
        assert page.text_content("body").count("an earlier line") == 5000


def test_two_hundred_cases_are_filtered_and_text_stays_text(report, page):
    run = large_run(198)
    cause = CRASH.model_copy(update={"title": MARKUP, "text": MARKUP, "context": [MARKUP]})
    run.cases += [result("failed", MARKUP, model=MARKUP), result("failed", fields={"cause": cause})]
    page.set_viewport_size(DESKTOP)
    page.goto(report(run).path.as_uri())
    assert page.title().startswith("38 of 200 cases did not pass")
    assert page.locator("img, script").count() == 1
    assert page.locator("#matrix a:not([tabindex='-1'])").count() == 0
    assert page.locator("#matrix a", has_text="sleep2 nz1").count() == 22

    def listed_after(*labels):
        for label in labels:
            page.locator(f"#filters button:text-matches('^{label} ')").dispatch_event("click")
        return page.locator(".case:not([hidden])").count()

    assert listed_after("tp2_ep") == 36
    assert listed_after("dp2_ep") == 72
    assert listed_after("failed", "eager") == 6
    page.fill("#search", "NZ1 dp2")
    assert page.locator(".case:visible > summary .id").all_inner_texts() == [
        "model_a-dp2_ep-eager-sleep2-nz1"
    ]
    page.locator("#matrix a.passed").first.dispatch_event("click")
    playwright.expect(page.locator(".case[open]")).to_be_in_viewport()
    assert listed_after() == 200


def test_a_week_reads_on_a_phone_without_the_script(report, browser):
    *earlier, tonight = week()
    page = browser.new_page(viewport=PHONE, java_script_enabled=False)
    page.goto(report(tonight, history=earlier).path.as_uri())
    assert page.evaluate(TOO_WIDE) == []
    assert page.locator(".case:visible").count() == 24
    assert page.locator("#trends svg:visible").count() == 6
    assert not page.is_visible("#search")
    page.locator("#flaky a").click()
    assert "moe-tp2-acl-nz1" in page.inner_text(".case[open] .command")
