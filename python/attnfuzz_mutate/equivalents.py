"""The file that says which mutants cannot change a result, and why."""

import codecs
import re
from pathlib import Path

from attnfuzz_mutate import Trouble

MOST_BYTES = 1 << 24


def read_equivalents(path: Path) -> dict[str, str]:
    """Reasons by mutant's name. A line has a name and a reason, or starts with # and is a comment."""
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise Trouble(f"{path} is past the limit of 16 MiB")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8", errors="replace").replace("\ufeff", "")
    reasons = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        entry = re.fullmatch(r"([0-9a-fA-F]{8})[\s:]+(\S.*)", line.strip())
        if entry is None:
            raise Trouble(f"{path}:{number}: must be a mutant's name of 8 characters, and then a reason")
        reasons[entry[1].lower()] = entry[2]
    return reasons
