"""Faults as patches to the bundled kernels.

Those in shipped/ come from reports on public kernels. Those in invented/ have no report.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.campaign import fingerprint


@dataclass(frozen=True)
class Shipped:
    patch: Path
    fault: str
    trigger: str
    library: str
    report: str | None
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.patch.stem

    @property
    def key(self) -> str:
        return f"{self.name} {fingerprint([self.patch])}"

    def plant(self, folder: Path) -> None:
        command = [
            "patch",
            "--quiet",
            "--force",
            "--fuzz=0",
            "--no-backup-if-mismatch",
            "-p1",
            "-i",
            str(self.patch),
        ]
        if subprocess.run(command, cwd=folder).returncode != 0:
            raise NoResult(f"{self.patch} no longer applies")


def all_shipped() -> list[Shipped]:
    found = []
    here = Path(__file__).resolve().parent
    for patch in [*sorted(here.glob("shipped/*.patch")), *sorted(here.glob("invented/*.patch"))]:
        text = patch.read_text()
        head = dict(re.findall(r"^(\w+): (.*)", text.partition("\n\n")[0], re.MULTILINE))
        files = tuple(re.findall(r"^\+\+\+ b/(\S+)", text, re.MULTILINE))
        found.append(
            Shipped(
                patch,
                head["Fault"],
                head["Trigger"],
                f"build/{head['Subject']}.so",
                head.get("Report"),
                files,
            )
        )
    return found
