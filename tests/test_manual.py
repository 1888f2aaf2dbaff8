"""The manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    """Return the page without its blocks of code, in which `#` starts a comment."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert not broken_links(page)


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# What `init` adds\n```\n# code\n```\n[a](#what-init-adds) [b](#code) [c](gone.md)")
    assert broken_links(page) == ["#code", "gone.md"]


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme]


def test_every_page_that_another_file_names_exists():
    missing = []
    for folder in (".github", "fixtures", "harness", "matrices", "suites"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".yaml", ".yml", ".j2", ".lock"):
                for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8")):
                    if not (ROOT / name).exists():
                        missing.append(f"{file}: {name}")
    assert not missing
