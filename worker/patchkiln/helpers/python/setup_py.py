"""What a setup.py declares, read without running it, which would need the source."""

import ast
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .files import read_text

KEYS = ("name", "python_requires", "install_requires", "setup_requires", "tests_require", "extras_require")
COMPUTED = object()  # stands for a value that only running the script would give

_MOST_ITEMS = 10_000  # a script can double a list on each line


class _FromFiles(list[str]):
    """`-r` lines, for a value that the script makes of requirements files."""


def read_setup_py(folder: Path) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(read_text(folder / "setup.py"))
    except (SyntaxError, ValueError, RecursionError):  # the installer will say what is wrong with it
        return {}
    script = _Script(folder)
    script.follow(module.body)
    return {key: script.value(node) for key, node in _arguments(module) if key in KEYS}


def _arguments(module: ast.Module) -> Iterator[tuple[Any, ast.expr]]:
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setup", "dict")):
            yield from ((keyword.arg, keyword.value) for keyword in node.keywords)
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            yield from (
                (key.value, value) for key, value in pairs if isinstance(key, ast.Constant) and key.value != "name"
            )


class _Script:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, Any] = {}

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            with contextlib.suppress(LookupError, TypeError):
                self._follow(statement)

    def _follow(self, statement: ast.stmt) -> None:
        names = self._names
        match statement:
            case ast.Assign([ast.Name(name), *_], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                names[name] = self.value(node)
            case ast.Assign([ast.Subscript(ast.Name(name), key)], node):
                names[name][self.value(key)] = self.value(node)
            case ast.AugAssign(ast.Name(name) as target, operator, node):
                names[name] = self.value(ast.BinOp(target, operator, node))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" as method), [node])):
                added = ast.List([node]) if method == "append" else node
                names[name] = self.value(ast.BinOp(ast.Name(name), ast.Add(), added))
            case ast.With(items, body):
                names |= {ast.unparse(i.optional_vars): self.value(i.context_expr) for i in items if i.optional_vars}
                self.follow(body)
            case ast.FunctionDef(name, body=body):
                names[name] = self._from_files(statement)
                self.follow(body)
            case ast.Try(body) | ast.For(body=body):
                self.follow(body)
            case ast.If(test, body, otherwise):
                # Such a condition mostly adds something for an old Python or for Windows.
                self.follow(body if "__name__" in ast.unparse(test) else otherwise)

    def value(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except (LookupError, TypeError, AttributeError, RecursionError):
            return self._from_files(node)

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._names[name]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                parts = (self.value(i.value) if isinstance(i, ast.Starred) else [self._evaluate(i)] for i in items)
                return _joined(*parts)
            case ast.Dict(keys, values):
                return {self._evaluate(key): self.value(one) for key, one in zip(keys, values, strict=True) if key}
            case ast.BinOp(left, ast.Add(), right):
                return _joined(self.value(left), self.value(right))
            case ast.Subscript(container, key):
                return self._evaluate(container)[self._evaluate(key)]
            case ast.Call(ast.Name("dict"), [], keywords):
                return {keyword.arg: self.value(keyword.value) for keyword in keywords}
            case ast.Call(ast.Name("list" | "tuple" | "set" | "sorted"), [argument]):
                return _joined(self.value(argument))
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "split" | "splitlines" as method), arguments):
                return getattr(text, method)(*map(self._evaluate, arguments))
        raise TypeError

    def _from_files(self, node: ast.AST) -> Any:
        """The requirements files that a computation names, or else those behind the variables that it uses."""
        parts = list(ast.walk(node))
        known = [self._names.get(part.id) for part in parts if isinstance(part, ast.Name)]
        texts = [part.value for part in parts if isinstance(part, ast.Constant)] + known
        named = [text for text in texts if isinstance(text, str) and text.endswith((".txt", ".in", ".pip"))]
        paths = [path for name in named for path in (name, f"requirements/{name}") if "req" in path.lower()]
        lines = [f"-r {path}" for path in paths if (self._folder / path).is_file()]
        lines = lines or [line for value in known if isinstance(value, _FromFiles) for line in value]
        return _FromFiles(dict.fromkeys(lines)) if lines else COMPUTED


def _joined(*lists: Any) -> list[Any]:
    if not all(isinstance(one, list) for one in lists) or sum(map(len, lists)) > _MOST_ITEMS:
        raise TypeError
    return [item for one in lists for item in one]
