"""Checks that the relative links and anchors in Markdown files exist, and the pages that other files name."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent
FENCED = re.compile(r"^[ \t]*(```+)[^`\n]*\n.*?^[ \t]*\1[ \t]*$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ +(.*?) *$", re.MULTILINE)
# This matches [text](target), [name]: target, and the attributes src and href.
LINK = re.compile(r'(?:\]\(|^\[[^]^]+\]: +|\b(?:src|href)=")([^)"\s]+)', re.MULTILINE)
PAGE_IN_CODE = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors_of(page: Path) -> set[str]:
    """Follows GitHub, which drops a heading's punctuation and numbers the headings that repeat."""
    titles = (re.sub(r"\]\([^)]*\)|[^\w -]", "", title) for title in HEADING.findall(prose_of(page)))
    counts = Counter(title.lower().replace(" ", "-") for title in titles)
    return {*counts, *(f"{name}-{number}" for name, count in counts.items() for number in range(1, count))}


def broken_links(file: Path) -> Iterator[str]:
    if file.suffix == ".md":
        folder, links = file.parent, LINK.findall(re.sub(r"`[^`]*`", "", prose_of(file)))
    else:
        folder, links = ROOT, PAGE_IN_CODE.findall(file.read_text(errors="replace"))
    for link in (link for link in links if not re.match(r"[a-z]+:", link)):
        name, _, anchor = unquote(link).partition("#")
        target = folder / name if name else file
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            yield f"{file.relative_to(ROOT)} refers to {link}, which does not exist"


def main() -> int:
    released = ":!tests/problem/released"  # These are frozen copies of what an earlier release stored.
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", released]
    files = [ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0")]
    found = [line for file in files if file.is_file() for line in broken_links(file)]
    print("\n".join(found) or "links: every page and anchor exists")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
