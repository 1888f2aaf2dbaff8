"""Read YAML into validated values, with a file and line for every error, and write it back.

Scalars stay text until a schema says what they are, so `2` equals `"2"`, `3.10` stays `3.10` and
`off` is a boolean only where one belongs.
"""

import glob
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    JsonValue,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError
from yaml import (
    CBaseLoader,
    MappingNode,
    MarkedYAMLError,
    Node,
    SafeDumper,
    ScalarNode,
    SequenceNode,
    YAMLError,
    dump,
)
from yaml.composer import Composer

from harness.errors import InputError, Place, suggestion

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_DEPTH = 40

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]{1,2})?", re.I)

# Pasted from a web page or typed with an input method: odd spaces, curly quotes, full-width ASCII.
_LOOKALIKE = re.compile("[\u00a0\u200b\u2018\u2019\u201c\u201d\u3000\u3001\u3010\u3011\uff01-\uff5e]")
_WIDE_COMMENT = re.compile("(^[!-~]*|\\s)\uff03")
_WIDE_COMMA = re.compile("[\u3001\uff0c]")
_WORD = re.compile("[A-Za-z]{2}")
# A value that starts like `>=0.13`, `*.json` or `@name`, which YAML takes for its own syntax.
_NEEDS_QUOTES = re.compile(r"[:\[,-]\s*([>|][=\d]|[!@%`]|\*\W)")
_STANDARD_TAG = "tag:yaml.org,2002:"

KeyPath = tuple[str | int, ...]
T = TypeVar("T")
S = TypeVar("S", bound=BaseModel)


class Unquoted(str):
    """A scalar written without quotes, which `typed` may read as a number or a boolean."""


def typed(value: Any) -> JsonValue:
    """Return free-form data with its unquoted numbers and booleans converted."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, Unquoted):
        if _INTEGER.fullmatch(value):
            return int(value.replace("_", ""))
        if _DECIMAL.fullmatch(value):
            return float(value)
        return BOOLEANS.get(value.lower(), str(value))
    plain: JsonValue = value
    return plain


def fold(key: str) -> str:
    """Return one spelling for keys that differ only in letter case, dashes or underscores."""
    return unicodedata.normalize("NFC", key).strip().lower().lstrip("-").replace("-", "_")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _OrLone:
    """Tells editors, through the JSON Schema, that one value may stand for a list."""

    @staticmethod
    def __get_pydantic_json_schema__(core: CoreSchema, describe: GetJsonSchemaHandler) -> JsonSchemaValue:
        many = describe(core)
        return {"anyOf": [many, many["items"]]}


OneOrMany = Annotated[list[T], BeforeValidator(_as_list), _OrLone]
Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
Word = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
Lowered = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def key_error(key: str, cause: str) -> PydanticCustomError:
    """Return the error that a validator raises about one key of its mapping."""
    return PydanticCustomError("key", "{cause}", {"cause": cause, "key": key})


def _distinct_names(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    spelling: dict[str, str] = {}
    for key in written:
        if spelling.setdefault(fold(key), key) != key:
            raise key_error(key, f"'{key}' repeats '{spelling[fold(key)]}'. Keep one of them.")
    return written


# A mapping whose keys are names that the user chooses.
Named = Annotated[dict[Word, T], BeforeValidator(_distinct_names)]


class Schema(BaseModel):
    """A mapping with known keys, in any letter case. A key left empty takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return {} if written is None else written
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in _distinct_names(written):
            if fold(key) not in known:
                raise key_error(key, f"unknown key '{key}'. {suggestion(fold(key), known)}")
        return {fold(key): value for key, value in written.items() if value is not None}


@dataclass(frozen=True, eq=False)
class Document:
    """The data of one YAML file, and the line of each key."""

    path: Path
    data: Any
    _lines: dict[KeyPath, int]

    def place(self, *keys: str | int) -> Place:
        """Return where this key or item is written, or else where its nearest parent is."""
        path: KeyPath = ()
        for key in keys:
            # A key that is not there may be the index of a lone value written for a list.
            deeper = (*path, fold(key) if isinstance(key, str) else key)
            if deeper in self._lines:
                path = deeper
        return Place(self.path, self._lines[path])

    def parse(self, schema: type[S]) -> S:
        """Return the data as the schema's type. Raises InputError at the first mistake."""
        try:
            return schema.model_validate(self.data)
        except ValidationError as invalid:
            error = invalid.errors()[0]
        keys: KeyPath = error["loc"]
        name = next((key for key in reversed(keys) if isinstance(key, str)), "the file")
        if error["type"] == "key":
            name, cause = error["ctx"]["key"], error["msg"]
            keys = (*keys, name)
        elif error["type"] == "missing":
            cause = f"'{name}' is required."
        elif error["type"] == "value_error":
            cause = f"{name}: {error['ctx']['error']}"
        elif error["type"] in ("model_type", "dict_type"):
            cause = f"{name}: expected 'key: value' entries."
        else:
            seen = f", not '{error['input']}'" if isinstance(error["input"], str) else ""
            cause = f"{name}: {error['msg'].replace('Input should be', 'expected')}{seen}."
        raise InputError(self.place(*keys), cause, name)


class _Composer(Composer, CBaseLoader):
    """libyaml parses, for speed. In older builds its own composer overflows the C stack on deep nesting."""

    def __init__(self, content: bytes) -> None:
        CBaseLoader.__init__(self, content)
        Composer.__init__(self)


def yaml_files(folder: Path) -> list[Path]:
    """Return the YAML files under a folder, by name. A broken link counts, so that it is reported."""
    # Unlike pathlib, glob follows links to folders, and skips hidden files such as .#a.yaml and ._a.yaml.
    names = glob.glob("**/*", root_dir=folder, recursive=True)  # noqa: PTH207
    paths = sorted(folder / name for name in names)
    return [path for path in paths if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()]


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> Document:
    """Return the file's data, with the line of each key."""
    root = read_nodes(path, max_bytes)
    reader = _Reader(path)
    data = None if root is None else reader.value(root, ())
    return Document(path, data, reader.lines)


def read_nodes(path: Path, max_bytes: int = MAX_BYTES) -> Node | None:
    """Return the file's YAML syntax tree, or None if it is empty. Raises InputError if it is not YAML."""
    start = Place(path, 1)
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(start, f"the file is larger than the limit of {max_bytes:,} bytes.")
        return _Composer(path.read_bytes()).get_single_node()
    except OSError as error:
        raise InputError(start, f"cannot be read: {error.strerror}.") from None
    except MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except YAMLError as error:
        cause = str(error).splitlines()[0]
        raise InputError(start, f"not readable as text ({cause}). Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(start, f"nested more than {MAX_DEPTH} levels deep.") from None


def _syntax_error(path: Path, error: MarkedYAMLError) -> InputError:
    line = column = 0
    if error.problem_mark:
        line, column = error.problem_mark.line, error.problem_mark.column
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")
    nearby = lines[: line + 1][-2:]
    character = nearby[-1][column : column + 1]
    problem = str(error.problem).replace("found character", f"found character {character!r}")
    if error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    cause = f"not valid YAML: {problem}."
    if any(re.match(r" *\t", text) for text in nearby):
        cause += " Indent with spaces, not tabs."
    if symbol := _NEEDS_QUOTES.search(nearby[-1]):
        cause += f" Put quotes around a value that starts with '{symbol[1][0]}'."
    if lookalike := _LOOKALIKE.search("".join(nearby)):
        cause += f" {_use_ascii(lookalike[0])}"
    return InputError(Place(path, line + 1), cause)


def _use_ascii(character: str) -> str:
    return f"Replace the {unicodedata.name(character).lower()} with its ASCII form."


def _mistyped_character(text: str, in_brackets: bool) -> str | None:
    """Return the character of an unquoted scalar that was meant as ASCII, if there is one."""
    found = _LOOKALIKE.search(text)
    if not found:
        return None
    if _WIDE_COMMENT.search(text):
        return "\uff03"
    if in_brackets and (comma := _WIDE_COMMA.search(text)):
        return comma[0]
    # In a sentence, such as a `why` in English or Chinese, these are proper punctuation.
    rest = _LOOKALIKE.sub("", text)
    words = [word for word in text.split() if _WORD.search(word)]
    is_sentence = not rest.isascii() or len(words) >= 3
    return None if is_sentence else found[0]


class _Reader:
    """Turns a syntax tree into plain data, within the limits on size and depth."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[KeyPath, int] = {(): 1}
        self.values = 0

    def value(self, node: Node, keys: KeyPath) -> Any:
        self._count(node, len(keys))
        if not node.tag.startswith(_STANDARD_TAG):
            cause = f"YAML reads '{node.tag}' as a tag. Put quotes around a value that starts with '!'."
            raise self._error(node, cause)
        if isinstance(node, ScalarNode):
            if node.style:
                return node.value
            self._refuse_lookalikes(node)
            return None if node.value.lower() in ("", "~", "null") else Unquoted(node.value)
        if isinstance(node, MappingNode):
            entries = self._entries(node, len(keys)).items()
            return {name: self._child(key, item, (*keys, fold(name))) for name, (key, item) in entries}
        assert isinstance(node, SequenceNode)
        for item in node.value:
            if isinstance(item, ScalarNode):
                self._refuse_lookalikes(item, in_brackets=bool(node.flow_style))
                # So that a word in a list is found by name too.
                self.lines[(*keys, fold(item.value))] = item.start_mark.line + 1
        return [self._child(item, item, (*keys, index)) for index, item in enumerate(node.value)]

    def _child(self, anchor: Node, node: Node, keys: KeyPath) -> Any:
        self.lines[keys] = anchor.start_mark.line + 1
        return self.value(node, keys)

    def _entries(self, mapping: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """Return a mapping's key and value nodes, with those that its `<<` keys bring in."""
        if not isinstance(mapping, MappingNode):
            raise self._error(mapping, "'<<' can only merge mappings.")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, item in mapping.value:
            self._count(key, depth)
            if not isinstance(key, ScalarNode):
                raise self._error(key, "a key must be a single word.")
            self._refuse_lookalikes(key)
            if key.value == "<<":
                for source in reversed(item.value) if isinstance(item, SequenceNode) else [item]:
                    merged |= self._entries(source, depth + 1)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"duplicate key '{key.value}'. Merge it with the one on line {first}.")
            else:
                own[key.value] = key, item
        return merged | own

    def _refuse_lookalikes(self, node: ScalarNode, *, in_brackets: bool = False) -> None:
        if not node.style and (character := _mistyped_character(node.value, in_brackets)):
            raise self._error(node, f"{_use_ascii(character)} To keep it, put quotes around the value.")

    def _count(self, node: Node, depth: int) -> None:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self._error(node, f"with its aliases, the file passes the limit of {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested more than {MAX_DEPTH} levels deep, or an alias contains itself.")

    def _error(self, node: Node, cause: str) -> InputError:
        return InputError(Place(self.path, node.start_mark.line + 1), cause)


@dataclass(frozen=True)
class OneLine:
    """A mapping or list that `yaml_text` writes in brackets, on one line."""

    value: dict[Any, Any] | list[Any]


def yaml_text(data: Any) -> str:
    """Return YAML that `read_document` reads back as the same data."""
    return dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


class _Dumper(SafeDumper):
    """Writes as people do: with indented lists, and no aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_data(self, data: Any) -> Node:
        if isinstance(data, str):
            return self.represent_scalar(f"{_STANDARD_TAG}str", str(data), _quoting(data))
        if not isinstance(data, OneLine):
            return super().represent_data(data)
        node = super().represent_data(data.value)
        assert isinstance(node, MappingNode | SequenceNode)
        node.flow_style = True
        return node


def _quoting(text: str) -> str | None:
    """Return the style that keeps this text as it is, or None to leave the choice to PyYAML."""
    if "\n" in text:
        return "|"
    is_other_type = not isinstance(typed(Unquoted(text)), str) or text.lower() == "null"
    # Without quotes, the reader would take a full-width comma for a typing mistake.
    return '"' if is_other_type or not text.isascii() else None
