"""The changes that can be made at one node of a C++ or CUDA syntax tree."""

import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

# An operator yields the texts that could replace the node. Its second argument is the whole file.
Operator = Callable[[Node, str], Iterator[str]]

_COMPARISONS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": "!=", "!=": "=="}
_ARITHMETIC = {"+": "-", "-": "+", "&&": "||", "||": "&&", "/": "%", "%": "/", "+=": "-=", "-=": "+="}
_WIDE = re.compile(r"(std::)?(u?int64_t|size_t|ptrdiff_t)|(unsigned )?long( long)?")
_INTEGER = re.compile(r"(std::)?(u?int\d+_t|size_t|ptrdiff_t)|int|unsigned|long( long)?|auto")
_STRIDE = re.compile(r"\w*(?:stride|pitch)\w*", re.IGNORECASE)
_WAITS = re.compile(
    r"(\w+::)*(__)?(sync|wait|commit|threadfence|cp_async_(wait|commit)|pipeline_(wait|commit))\w*"
)


def text_of(node: Node | None) -> str:
    return node.text.decode("latin-1") if node is not None and node.text is not None else ""


def _parts(node: Node) -> tuple[str, str, str]:
    if node.type not in ("binary_expression", "assignment_expression"):
        return "", "", ""
    left, sign, right = (text_of(node.child_by_field_name(name)) for name in ("left", "operator", "right"))
    return left, sign, right


def comparison(node: Node, _: str) -> Iterator[str]:
    left, sign, right = _parts(node)
    if sign in _COMPARISONS:
        yield f"{left} {_COMPARISONS[sign]} {right}"


def arithmetic(node: Node, _: str) -> Iterator[str]:
    left, sign, right = _parts(node)
    if sign in _ARITHMETIC:
        yield f"({left} {_ARITHMETIC[sign]} {right})"


def _is_integer_initialiser(node: Node) -> bool:
    holder = node.parent
    if holder is None or holder.type != "init_declarator" or holder.child_by_field_name("value") != node:
        return False
    declared = text_of(holder.parent.child_by_field_name("type")) if holder.parent else ""
    if declared == "auto" and not text_of(node).startswith("static_cast<int"):
        return False
    return bool(_INTEGER.fullmatch(declared)) and node.type not in ("argument_list", "initializer_list")


def off_by_one(node: Node, _: str) -> Iterator[str]:
    text = text_of(node)
    if node.type == "number_literal":
        if text.isdigit():
            yield str(int(text) + 1)
            yield f"({int(text) - 1})"
    elif _is_integer_initialiser(node):
        yield f"({text}) + 1"
        yield f"({text}) - 1"


def swapped_operands(node: Node, _: str) -> Iterator[str]:
    left, sign, right = _parts(node)
    if sign in ("-", "/", "%", "<", "<=", ">", ">=", "<<", ">>"):
        yield f"(({right}) {sign} ({left}))"
    if node.type == "conditional_expression":
        test, yes, no = (
            text_of(node.child_by_field_name(n)) for n in ("condition", "consequence", "alternative")
        )
        yield f"{test} ? ({no}) : ({yes})"


def swapped_stride(node: Node, source: str) -> Iterator[str]:
    text = text_of(node)
    if node.type in ("identifier", "field_identifier") and _STRIDE.fullmatch(text):
        yield from sorted(set(_STRIDE.findall(source)) - {text, "stride", "strides", "pitch"})
    # Exchange a stride of K for the same stride of V, or the reverse.
    if node.type == "field_expression" and _STRIDE.fullmatch(text_of(node.child_by_field_name("field"))):
        yield re.sub(r"\b[kv](?=\.)", lambda name: "v" if name[0] == "k" else "k", text)


def _is_narrowable_type(node: Node) -> bool:
    holder = node.parent
    if holder is None or holder.child_by_field_name("type") != node:
        return False
    if holder.type != "type_descriptor":
        return True
    # A template's argument must agree with the function's own, but a cast's need not.
    user = holder.parent.parent if holder.parent else None
    return text_of(user).startswith("static_cast<") or (holder.parent or holder).type == "cast_expression"


def narrowed(node: Node, _: str) -> Iterator[str]:
    if _is_narrowable_type(node):
        if _WIDE.fullmatch(text_of(node)):
            yield "int"
        elif text_of(node) == "int":
            yield "short"


def dropped_wait(node: Node, _: str) -> Iterator[str]:
    call = node.named_children[0] if node.type == "expression_statement" and node.named_children else None
    if (
        call
        and call.type == "call_expression"
        and _WAITS.match(text_of(call.child_by_field_name("function")))
    ):
        yield ";"


OPERATORS: list[Operator] = [
    comparison,
    arithmetic,
    off_by_one,
    swapped_operands,
    swapped_stride,
    narrowed,
    dropped_wait,
]
