"""Reads the file that says which mutants cannot change a result, and why."""

import re
from pathlib import Path

from attnfuzz_mutate import NoResult

MOST_BYTES = 1 << 24


def read_equivalents(path: Path) -> dict[str, str]:
    """Maps each mutant's name to its reason. A line has a name and a reason, or is a comment after #."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(MOST_BYTES + 1)
    if len(text) > MOST_BYTES:
        raise NoResult(f"{path} is past the limit of 16 MiB")
    # Invalid bytes have become surrogates. NUL is valid UTF-8, but only other encodings put it in text.
    if re.search("[\0\udc80-\udcff]", text):
        raise NoResult(f"{path} is not UTF-8 text; save it as UTF-8, with or without a byte-order mark")
    reasons = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        entry = re.fullmatch(r"([0-9a-fA-F]{8})[\s:]+(\S.*)", line.strip())
        if entry is None:
            raise NoResult(f"{path}:{number}: must be a mutant's name of 8 characters, and then a reason")
        reasons[entry[1].lower()] = entry[2]
    return reasons
