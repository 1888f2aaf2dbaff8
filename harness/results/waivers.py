"""Known failures, as fixtures/waivers.yaml lists them."""

from datetime import date
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints

from harness.backends.base import Backend
from harness.documents import Lowered, OneOrMany, Schema, Word, fold, read_document
from harness.errors import Place
from harness.files import SHIPPED
from harness.matrix.case import Case
from harness.matrix.settings import Releases, Soc, in_range

FILE = Path("fixtures/waivers.yaml")

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _read_day(written: object) -> date:
    try:
        return date.fromisoformat(str(written))
    except ValueError:
        raise ValueError(f"write the day as year-month-day, such as 2027-04-01, not '{written}'.") from None


class Waiver(Schema):
    axes: dict[Word, OneOrMany[Word]] = Field(min_length=1)
    releases: Releases | None = None
    socs: OneOrMany[Annotated[Soc, Lowered]] = Field([])
    check: Word = Field(description="The check that fails, such as test_waking.")
    shows: _Text = Field(description="Words in its message or in the log line of its cause.")
    reason: _Text
    link: _Text
    expires: Annotated[date, BeforeValidator(_read_day)] = Field(
        description="The last day on which it holds."
    )

    def __str__(self) -> str:
        return f"{self.reason} ({self.link}, until {self.expires})"

    @property
    def expired(self) -> bool:
        return date.today() > self.expires

    def covers(self, case: Case, backend: Backend) -> bool:
        if self.releases and not (backend.release and in_range(backend.release, self.releases)):
            return False
        if self.socs and backend.soc not in self.socs:
            return False
        own = {fold(axis): fold(str(label)) for axis, label in case.axes.items()}
        return all(own.get(fold(axis), "") in map(fold, labels) for axis, labels in self.axes.items())

    def is_for(self, check: str) -> bool:
        """Without a parameter, as in `test_length`, it is for `test_length[long]` too."""
        return self.check in (check.lower(), check.lower().partition("[")[0])


class _File(Schema):
    waivers: OneOrMany[Waiver] = Field([])


def read_waivers() -> list[tuple[Place, Waiver]]:
    """From this folder's file, or else the packaged one."""
    document = read_document(FILE if FILE.exists() else SHIPPED / FILE)
    return [(document.place("waivers", i), waiver) for i, waiver in enumerate(document.parse(_File).waivers)]
