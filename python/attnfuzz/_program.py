"""Finds the native program, and starts it."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn


def native_program() -> str:
    package = Path(__file__).parent
    inside = package / "bin" / "attnfuzz"
    # `cmake --install` puts the package two folders below the prefix.
    return str(inside if inside.exists() else package.parent.parent / "bin" / "attnfuzz")


def get_include() -> str:
    """Returns the folder that has attnfuzz/subject.h, for a compiler's -I."""
    return str(Path(native_program()).resolve().parent.parent / "include")


def command_name() -> str:
    """Returns the word that starts this installation from a shell, for the commands in reports."""
    for scheme in (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")):
        paths = sysconfig.get_paths(scheme)
        script = Path(paths["scripts"]) / "attnfuzz"
        if script.exists() and Path(__file__).is_relative_to(paths["platlib"]):
            return "attnfuzz" if shutil.which("attnfuzz") == str(script) else str(script)
    return native_program()


def program_environment(command: str) -> dict[str, str]:
    return {**os.environ, "ATTNFUZZ_PYTHON": sys.executable, "ATTNFUZZ_COMMAND": command}


def become_program(words: list[str]) -> NoReturn:
    # Python ignores these two signals, and the program would inherit that through exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(native_program(), [command_name(), *words])
