"""What every part of lint returns."""

from dataclasses import dataclass

from harness.errors import Place


@dataclass(frozen=True)
class Finding:
    """One mistake in a file, such as a setting that does nothing."""

    place: Place
    key: str
    message: str
