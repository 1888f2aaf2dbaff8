import html
import json
import re

import pytest

from harness.cli.main import main


@pytest.fixture
def report(tmp_path, capsys):
    def render(*runs, previous=None, history=(), options=()):
        for number, run in enumerate(runs):
            run.save(tmp_path / "runs" / f"shard-{number}")
        words = ["report", str(tmp_path / "runs"), "--out", str(tmp_path / "report"), "--json", *options]
        for number, run in enumerate(history):
            run.save(tmp_path / "history" / f"night-{number}")
            words += ["--history", str(tmp_path / "history")]
        if previous:
            previous.save(tmp_path / "previous")
            words += ["--previous", str(tmp_path / "previous")]
        assert main(words) == 0
        return Report(tmp_path / "report", json.loads(capsys.readouterr().out)["green"])

    return render


class Report:
    def __init__(self, folder, green):
        self.green = green
        self.path = folder / "index.html"
        self.page = self.path.read_text(encoding="utf-8")
        self.top = self.page.partition("<body>")[2].partition("</header>")[0]
        self.summary = (folder / "summary.md").read_text(encoding="utf-8")

    def words(self, section):
        markup = re.search(rf'<section id="{section}">(.*?)</section>', self.page, re.S)[1]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
