"""Where the native program is."""

import shutil
import sysconfig
from pathlib import Path


def native_program() -> str:
    package = Path(__file__).parent
    inside = package / "bin" / "attnfuzz"
    # `cmake --install` puts the package two folders below the prefix.
    return str(inside if inside.exists() else package.parent.parent / "bin" / "attnfuzz")


def command_name() -> str:
    """What starts this installation from a shell, for the commands in reports."""
    for scheme in (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")):
        paths = sysconfig.get_paths(scheme)
        script = Path(paths["scripts"]) / "attnfuzz"
        if script.exists() and Path(__file__).is_relative_to(paths["platlib"]):
            return "attnfuzz" if shutil.which("attnfuzz") == str(script) else str(script)
    return native_program()
