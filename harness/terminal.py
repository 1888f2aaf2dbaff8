"""Keeps text from users, models and logs from commanding a terminal or a CI runner."""

import re
import unicodedata
from collections.abc import Callable

# Shows the user one line about work under way.
Progress = Callable[[str], None]

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_PLAIN = re.compile(r"[^\t\n -~]")
# Controls, invisible formatting (such as a change of direction), lone surrogates and line separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}

# GitHub's runner obeys `::name` after any indent, and `##[name]` anywhere. Azure's obeys `##vso[name]`.
_LINE_COMMAND = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"##(?=(?:vso)?\[)")


def printable(text: str) -> str:
    """Return the text with control characters escaped and runner commands broken by a space.

    Line feeds, tabs and the letters of any script stay. A second call changes nothing.
    """
    text = _NOT_PLAIN.sub(_escape, text.replace("\r\n", "\n"))
    text = _LINE_COMMAND.sub(r"\1: ", text)
    return _INLINE_COMMAND.sub("## ", text)


def without_colour(text: str) -> str:
    """Return a log's text without the escape codes that colour it."""
    return _COLOUR.sub("", text)


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    if unicodedata.category(character) in _UNSAFE_CATEGORIES:
        return character.encode("unicode_escape").decode()
    return character
