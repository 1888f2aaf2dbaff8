"""The files that hold a project's checks, found without pytest."""

import ast
import filecmp
from pathlib import Path

from harness.errors import InputError, Place
from harness.files import SHIPPED

PACKAGED = SHIPPED / "suites"
OWN = Path("suites")


def files_in(folder: Path) -> list[Path]:
    """Return the files at any depth that pytest takes for tests by default."""
    return sorted({*folder.rglob("test_*.py"), *folder.rglob("*_test.py")})


def own_suites() -> list[Path]:
    """Return the files in ./suites, but for exact copies of packaged ones, such as a checkout has."""
    files = []
    for file in files_in(OWN):
        packaged = PACKAGED / file.relative_to(OWN)
        if not (packaged.is_file() and filecmp.cmp(file, packaged, shallow=False)):
            files.append(file)
    return files


def known_check_names() -> set[str]:
    """Return the names of the tests in the packaged suites and in ./suites, without importing them."""
    names = set()
    for file in [*files_in(PACKAGED), *own_suites()]:
        try:
            tree = ast.parse(file.read_bytes(), str(file))
        except SyntaxError as error:
            raise InputError(Place(file, error.lineno or 1), f"this is not Python: {error.msg}.") from None
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.alias):
                names.add(node.asname or node.name)
    return {name for name in names if name.startswith("test")}
