"""Changes single entries of a YAML file that a person wrote, and leaves the rest of its text as it is."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yaml import CBaseLoader, MappingNode, Node, ScalarNode, SequenceNode, YAMLError, compose

from harness.documents import OneLine, fold, yaml_text
from harness.errors import HarnessError
from harness.files import write_atomically

_NEWLINE = re.compile(r"\r\n?|\n")
_COMMENT = re.compile(r"#.*")


class CannotEdit(Exception):
    """The text has no such entry, or an edit would leave it no longer YAML."""


class _Entry(NamedTuple):
    mapping: MappingNode
    key: Node
    value: Node


class Editor:
    """The text of one file that `read_document` accepts. Nothing is written before `save`."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # so that a link stays a link
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        self._bom = "\ufeff" if content.startswith(codecs.BOM_UTF8) else ""
        self._newline = first[0] if (first := _NEWLINE.search(text)) else "\n"
        self.text = _NEWLINE.sub("\n", text).removesuffix("\n") + "\n"

    def save(self) -> None:
        """Replace the file, in UTF-8, with its line endings and permissions."""
        try:
            mode = self._path.stat().st_mode
            write_atomically(self._path, self._bom + self.text.replace("\n", self._newline))
            self._path.chmod(mode)
        except OSError as error:
            raise HarnessError(f"{self._path} cannot be written: {error.strerror}.") from None

    def has(self, keys: Sequence[str]) -> bool:
        return len(self._entries(keys)) == len(keys)

    def values(self) -> dict[tuple[str, ...], list[str]]:
        """Return the scalars under each path of keys, with aliases expanded."""
        values: dict[tuple[str, ...], list[str]] = {}
        for keys, scalar in _scalars(self._root(), ()):
            values.setdefault(keys, []).append(scalar)
        return values

    def remove(self, keys: Sequence[str], keep: int) -> list[str]:
        """Remove an entry, and the parents that held nothing else, but for the first ``keep`` of the keys.

        Comments on the removed lines stay, each on a line of its own. Returns those lines.
        """
        entries = self._entries(keys)
        if len(entries) < len(keys):
            raise CannotEdit
        while len(entries) > keep + 1 and self._can_drop(entries[-1].mapping, entries[-2]):
            entries.pop()
        entry = entries[-1]
        if entry.mapping.flow_style:
            self._remove_from_brackets(entry)
            return []
        return self._remove_lines(entry)

    def add(self, keys: Sequence[str], value: Any, comments: Sequence[str] = ()) -> None:
        """Add an entry at the end of its mapping, with any parents that are missing.

        ``comments`` are lines that `remove` returned. They move above the entry, if it gets a line.
        """
        entries = self._entries(keys)[: len(keys) - 1]
        mapping = entries[-1].value if entries else self._root()
        if not isinstance(mapping, MappingNode):
            raise CannotEdit
        name, *inner = keys[len(entries) :]
        for key in reversed(inner):
            value = {key: value}
        if mapping.flow_style:
            written = yaml_text(OneLine({name: value})).strip()[1:-1]
            position = _end(mapping.value[-1][1]) if mapping.value else _end(mapping) - 1
            self._replace(position, position, f", {written}" if mapping.value else written)
            return
        indent = " " * mapping.value[0][0].start_mark.column
        lines = [comment.strip() for comment in comments] + yaml_text({name: value}).splitlines()
        position = self._line_end(self._last_character(mapping))
        added = "".join(f"{indent}{line}\n" for line in lines)
        before, after = self.text[:position], self.text[position:]
        left_behind = "\n" + "".join(comments)
        if left_behind in before:
            before = before.replace(left_behind, "\n", 1)
        else:
            after = f"\n{after}".replace(left_behind, "\n", 1)[1:]
        self.text = before + added + after

    def _root(self) -> Node:
        try:
            root: Node | None = compose(self.text, CBaseLoader)
        except YAMLError:
            raise CannotEdit from None
        if root is None:
            raise CannotEdit
        return root

    def _entries(self, keys: Sequence[str]) -> list[_Entry]:
        """Return the entries along a path, as far as they exist. The last key must be spelled exactly."""
        entries = []
        node = self._root()
        for depth, name in enumerate(keys, start=1):
            spelling = str if depth == len(keys) else fold
            found = [entry for entry in _entries_of(node) if spelling(entry.key.value) == spelling(name)]
            if not found:
                break
            entries.append(found[0])
            node = found[0].value
        return entries

    def _can_drop(self, mapping: MappingNode, parent: _Entry) -> bool:
        """Return whether a mapping has one entry, and no alias names it."""
        has_anchor = self.text[_start(mapping)] == "&"
        return len(mapping.value) == 1 and parent.value is mapping and not has_anchor

    def _remove_from_brackets(self, entry: _Entry) -> None:
        start, end = _start(entry.key), _end(entry.value)
        if comma := re.compile(r"\s*, *").match(self.text, end):
            end = comma.end()
        elif before := re.search(r", *\Z", self.text[:start]):
            start = before.start()
        line_start = self.text.rfind("\n", 0, start) + 1
        if self.text[end] == "\n" and not self.text[line_start:start].strip():
            start, end = line_start, end + 1
        self._replace(start, end, "")

    def _remove_lines(self, entry: _Entry) -> list[str]:
        indent = " " * entry.key.start_mark.column
        start = _start(entry.key) - len(indent)
        end = self._line_end(max(_start(entry.key), self._last_character(entry.value)))
        masked = self.text
        for scalar in [entry.key, *_leaves(entry.value)]:
            length = _end(scalar) - _start(scalar)
            masked = masked[: _start(scalar)] + " " * length + masked[_end(scalar) :]
        comments = [f"{indent}{comment}\n" for comment in _COMMENT.findall(masked[start:end])]
        # With no entry left, YAML would read the mapping as null.
        empty = f"{indent}{{}}\n" if len(entry.mapping.value) == 1 else ""
        self._replace(start, end, "".join(comments) + empty)
        return comments

    def _last_character(self, node: Node) -> int:
        """Return where a node's own text ends. Its end mark lies after any comments that follow."""
        if isinstance(node, ScalarNode) or node.flow_style:  # type: ignore[attr-defined]
            return len(self.text[: _end(node)].rstrip()) - 1
        return max(map(self._last_character, _children(node)))

    def _line_end(self, position: int) -> int:
        return self.text.index("\n", position) + 1

    def _replace(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]


def _start(node: Node) -> int:
    return int(node.start_mark.index)


def _end(node: Node) -> int:
    return int(node.end_mark.index)


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value)


def _leaves(node: Node) -> Iterator[Node]:
    if isinstance(node, ScalarNode):
        yield node
    else:
        for child in _children(node):
            yield from _leaves(child)


def _entries_of(node: Node) -> Iterator[_Entry]:
    """Yield a mapping's own entries, then those that `<<` brings in. Of a list, yield those of its items."""
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _entries_of(item)
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if key.value != "<<":
                yield _Entry(node, key, value)
        for key, value in reversed(node.value):
            if key.value == "<<":
                yield from _entries_of(value)


def _scalars(node: Node, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(node, ScalarNode):
        yield above, node.value
    elif isinstance(node, SequenceNode):
        for item in node.value:
            yield from _scalars(item, above)
    else:
        for entry in _entries_of(node):
            yield from _scalars(entry.value, (*above, entry.key.value))
