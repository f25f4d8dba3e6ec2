"""Extracts the source of this package's own functions, in a form that runs without attnfuzz."""

import ast
import copy
import inspect
import keyword
import sys
import textwrap
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


class _Plain(ast.NodeTransformer):
    """Drops decorators and annotations, which would name attnfuzz."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns = [], None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value is not None
        return ast.copy_location(ast.Assign([node.target], node.value), node)


def source_of(function: Any) -> str:
    source = textwrap.dedent(inspect.getsource(function))
    tree = ast.parse(source).body[0]
    assert isinstance(tree, ast.FunctionDef)
    # The body is kept as it is written, unless it has annotations too.
    plain = ast.unparse(_Plain().visit(copy.deepcopy(tree)))
    nodes = (node for part in tree.body for node in ast.walk(part))
    if any(isinstance(node, ast.FunctionDef | ast.AnnAssign) for node in nodes):
        return plain
    return "\n".join([plain.partition("\n")[0], *source.splitlines()[tree.body[0].lineno - 1 :]])


def codes_in(code: CodeType) -> list[CodeType]:
    return [code, *(inner for one in code.co_consts if isinstance(one, CodeType) for inner in codes_in(one))]


def names_in(code: CodeType) -> list[str]:
    # When pytest rewrites a module's asserts, it adds names such as `@pytest_ar`, which the source lacks.
    return [name for one in codes_in(code) for name in one.co_names if name.isidentifier()]


def with_needs(subject: FunctionType | type) -> tuple[list[str], list[str]]:
    """Returns the imports that a function or class needs, and the source of its helpers and of itself."""
    imports: dict[str, None] = {}
    sources: dict[FunctionType, str] = {}

    def add(one: FunctionType) -> None:
        for name in names_in(one.__code__):
            thing = one.__globals__.get(name)
            home = getattr(thing, "__module__", None) or ""
            if isinstance(thing, ModuleType):
                imports[f"import {thing.__name__}" + f" as {name}" * (name != thing.__name__)] = None
            elif isinstance(thing, FunctionType) and home.startswith("attnfuzz."):
                if thing is not one and thing not in sources:
                    add(thing)
            elif home.startswith("attnfuzz."):
                imports[f"from types import SimpleNamespace as {name}"] = None
            elif thing is not None and getattr(sys.modules.get(home), name, None) is thing:
                # An alias of a type, which only annotations use, has another name in its own module.
                imports[f"from {home} import {name}"] = None
        sources[one] = source_of(one)

    if isinstance(subject, FunctionType):
        add(subject)
        return list(imports), list(sources.values())
    methods = [one for one in vars(subject).values() if isinstance(one, FunctionType)]
    for method in methods:
        add(method)
    body = textwrap.indent("\n\n".join(map(sources.pop, methods)), "    ")
    return list(imports), [*sources.values(), f"class {subject.__name__}:\n{body}"]


def alias_of(name: str) -> str:
    """Returns the name under which a short script imports a subject. It must not be one of its variables."""
    last = name.rpartition(".")[2]
    is_free = last.isidentifier() and len(last) > 3 and last not in ("apply", "device", "reference", "result")
    return last if is_free and not keyword.iskeyword(last) else "kernel"


def path_line(module: str, folder: Path) -> str:
    """Returns the line that makes a module importable, unless it is installed."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "" if "-packages/" in file else f"sys.path.insert(0, {str(folder)!r})\n"
