"""Lists every mutant of some source files, in an order that a seed sets."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from attnfuzz_mutate.operators import OPERATORS

# A change inside one of these either fails to compile or leaves the running code the same.
_LEFT_ALONE = ("static_assert_declaration", "template_parameter_list", "alignas_qualifier", "launch_bounds")


@dataclass(frozen=True)
class Mutant:
    name: str
    """A hash that stays the same as long as the file's path and the line's text do."""
    kind: str
    path: str
    line: int
    start: int
    end: int
    old: str
    new: str

    def applied_to(self, source: bytes) -> bytes:
        return source[: self.start] + self.new.encode("latin-1") + source[self.end :]

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {_one_line(self.old)}  ->  {_one_line(self.new)}"


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isascii() and c.isprintable() else " " for c in text).split())


def _without_macros(source: bytes) -> bytes:
    """Blanks the byte-order mark, and the CPU back end's macros, which the grammar cannot read."""
    source = re.sub(rb"SIMT_CONSTANT\(([^()]*)\)", lambda found: found[1].rjust(len(found[0])), source)
    macros = rb"\A\xef\xbb\xbf|(::inline )?\bSIMT_(KERNEL\(.*?\)|[A-Z_]+)"
    return re.sub(macros, lambda found: b" " * len(found[0]), source)


def _nodes(node: Node, inside: bool = False) -> Iterator[Node]:
    """Yields the nodes inside functions. A constant outside them usually only tunes a kernel."""
    if node.type in _LEFT_ALONE:
        return
    inside = inside or node.type == "function_definition"
    if inside:
        yield node
    for child in node.named_children:
        yield from _nodes(child, inside)


def mutants_of(path: str, source: bytes) -> Iterator[Mutant]:
    tree = Parser(Language(tree_sitter_cuda.language())).parse(_without_macros(source))
    text = source.decode("latin-1")
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)
    lines = text.split("\n")
    seen: Counter[str] = Counter()
    for node in _nodes(tree.root_node):
        start, end = node.start_byte, node.end_byte
        old, row = text[start:end], text.count("\n", 0, start)
        for operator in OPERATORS:
            for new in operator(node, code):
                if _one_line(new) == _one_line(old):
                    continue
                key = "\0".join([path, *map(_one_line, (lines[row], old, new))])
                seen[key] += 1
                name = hashlib.sha256(f"{key}\0{seen[key]}".encode()).hexdigest()[:8]
                yield Mutant(name, operator.__name__.replace("_", "-"), path, row + 1, start, end, old, new)


def shuffled(root: Path, paths: Iterable[str], seed: int) -> list[Mutant]:
    """Sorts by a hash of each name, so an edit to the source leaves the other mutants in their order."""
    found = [mutant for path in paths for mutant in mutants_of(path, (root / path).read_bytes())]
    return sorted(found, key=lambda mutant: hashlib.sha256(f"{seed} {mutant.name}".encode()).digest())
