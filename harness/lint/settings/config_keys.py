"""The `additional_config` keys that a package's code reads.

Where the code leaves doubt, a key counts as read: a missed finding costs less than a false one.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = "additional_config"
ROOT_CLASS = "AscendConfig"  # in newer releases, a dataclass whose fields are the top-level keys
ANY = "*"  # stands for the other keys of a block that may take more than the code shows

_MAX_DEPTH = 3  # of blocks within blocks
_PASSES = 3  # each follows a value through at least one more name

Keys = tuple[str, ...]
Classes = dict[str, ast.ClassDef]


def config_keys(sources: dict[Path, bytes]) -> set[Keys]:
    """Return paths such as ("additional_config", "eplb_config", "dynamic_eplb")."""
    modules = [_Module(ast.parse(text, file)) for file, text in sources.items()]
    classes = next((module.classes for module in modules if ROOT_CLASS in module.classes), {})
    read = {path for module in modules for path in module.reads()}
    described: set[Keys] = set()
    for module in modules:
        for block, owner in module.blocks_given_to(classes):
            described.update(_members(block, owner, classes))
    if ROOT_CLASS in classes:
        # A field that is kept from the user's block, and read from it nowhere else, is the engine's own.
        internal = {path for module in modules for path in module.filtered_out()} - read
        described |= {
            path for path in _fields((ROOT,), classes[ROOT_CLASS], classes) if path[:2] not in internal
        }
    # A block that no class describes may be handed whole to code that is not scanned.
    undescribed = {path[:-1] for path in read} - {path[:-1] for path in described} - {(ROOT,)}
    return read | described | {(*block, ANY) for block in undescribed}


class _Module:
    """Follows values through the names of one file, taking no account of scope or order."""

    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(ast.walk(tree))
        self.classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
        self.strings: dict[str, set[str]] = defaultdict(set)
        self.held: dict[str, set[Keys]] = defaultdict(set)
        bindings = [(name, value) for name, value in (*self._assignments(), *self._arguments()) if name]
        for name, value in bindings * _PASSES:
            self.strings[name] |= self._texts(value)
            self.held[name] |= self._paths(value)

    def reads(self) -> set[Keys]:
        """Return the keys that the code looks up, unless it only does so to refuse them."""
        refusals = {test for node in self.nodes for test in _refusing_tests(node)}
        lookups = [node for node in self.nodes if _lookup(node) and node not in refusals]
        return {path for node in lookups for path in self._paths(node)}

    def filtered_out(self) -> Iterator[Keys]:
        """Yield the keys in NAMES, from `for k, v in block.items() if k not in NAMES`."""
        for node in self.nodes:
            match node:
                case ast.comprehension(
                    iter=ast.Call(ast.Attribute(mapping, "items")),
                    ifs=[ast.Compare(_, [ast.NotIn()], [names])],
                ):
                    for block in self._paths(mapping):
                        yield from ((*block, text) for text in self._texts(names))

    def blocks_given_to(self, classes: Classes) -> Iterator[tuple[Keys, ast.ClassDef]]:
        """Yield each block and its class, from `Class(block)`, `Class(**block)` and `Class.parse(block)`."""
        for call in (node for node in self.nodes if isinstance(node, ast.Call)):
            name = _name(call.func.value if isinstance(call.func, ast.Attribute) else call.func)
            if name in classes:
                for argument in (*call.args, *(word.value for word in call.keywords if not word.arg)):
                    yield from ((path, classes[name]) for path in self._paths(argument) - {(ROOT,)})

    def _paths(self, node: ast.AST) -> set[Keys]:
        """Return the parts of `additional_config` that an expression may stand for."""
        if lookup := _lookup(node):
            mapping, key = lookup
            blocks = (path for path in self._paths(mapping) if len(path) <= _MAX_DEPTH)
            return {(*block, text) for block in blocks for text in self._texts(key)}
        if name := _name(node):
            return {(ROOT,)} if name == ROOT else self.held[name]
        return {path for part in _alternatives(node) for path in self._paths(part)}

    def _texts(self, node: ast.expr) -> set[str]:
        return {*_strings(node), *self.strings[_name(node)]}

    def _assignments(self) -> Iterator[tuple[str, ast.expr]]:
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                yield from ((_name(target), node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                yield _name(node.target), node.value
            elif isinstance(node, ast.For | ast.comprehension):
                yield _name(node.target), node.iter

    def _arguments(self) -> Iterator[tuple[str, ast.expr]]:
        """Yield each parameter and its value, from calls of this file's own functions and methods."""
        signatures = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ast.FunctionDef):
                signatures[node.name].append(
                    [arg.arg for arg in node.args.args if arg.arg not in ("self", "cls")]
                )
        for node in self.nodes:
            match node:
                case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("self" | "cls"), name), values, words):
                    for parameters in signatures[name]:
                        yield from zip(parameters, values, strict=False)
                        yield from ((word.arg or "", word.value) for word in words)


def _members(block: Keys, owner: ast.ClassDef, classes: Classes) -> Iterator[Keys]:
    """Yield the keys that a class takes from the block it is given."""
    yield from _fields(block, owner, classes)
    for statement in owner.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Dict):  # of defaults
            yield from ((*block, text) for key in statement.value.keys if key for text in _strings(key))
        elif isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            optional = statement.args.args[len(statement.args.args) - len(statement.args.defaults) :]
            yield from ((*block, arg.arg) for arg in (*optional, *statement.args.kwonlyargs))
    for node in ast.walk(owner):
        if (lookup := _lookup(node)) and _name(lookup[0]) not in (ROOT, "Literal"):
            yield from ((*block, text) for text in _strings(lookup[1]))
        elif isinstance(node, ast.Call) and _name(node.func) == "setattr":
            yield (*block, ANY)


def _fields(block: Keys, owner: ast.ClassDef, classes: Classes) -> Iterator[Keys]:
    others = {name: node for name, node in classes.items() if node is not owner}
    for field in owner.body:
        if isinstance(field, ast.AnnAssign) and not (name := _name(field.target)).startswith("_"):
            yield (*block, name)
            for kind in {_name(node) for node in ast.walk(field.annotation)} & others.keys():
                yield from _members((*block, name), others[kind], others)


def _lookup(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Return the mapping and the key of `m.get(k)`, `m[k]`, `k in m` and the like."""
    match node:
        case ast.Call(ast.Attribute(mapping, "get" | "pop" | "setdefault"), [key, *_]):
            return mapping, key
        case ast.Subscript(mapping, key, ast.Load()) | ast.Compare(key, [ast.In() | ast.NotIn()], [mapping]):
            return mapping, key
    return None


def _refusing_tests(node: ast.AST) -> Iterator[ast.AST]:
    """Yield each `key in block` in the condition of an `if` that only raises."""
    match node:
        case ast.If(condition, [ast.Raise()], []):
            parts = [condition]
            while parts:
                match part := parts.pop():
                    case ast.BoolOp(_, values):
                        parts += values
                    case ast.Compare(_, [ast.In()]):
                        yield part


def _alternatives(node: ast.AST) -> list[ast.expr]:
    """Return the expressions whose value this one may pass on."""
    match node:
        case ast.BoolOp(_, values) | ast.Dict(_, values) | ast.Call(ast.Name("dict" | "cast"), values):
            return values
        case ast.IfExp(_, chosen, otherwise):
            return [chosen, otherwise]
        case ast.Call(ast.Attribute(mapping, "copy")):
            return [mapping]
    return []


def _name(node: ast.AST) -> str:
    """Return `x` for `x`, `anything.x` and `getattr(anything, "x")`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return ""


def _strings(node: ast.expr) -> list[str]:
    items = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
