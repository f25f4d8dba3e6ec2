"""The `attnfuzz` command. It runs the native program, and has it use this interpreter for Python subjects."""

import os
import sys

from attnfuzz._program import become_program


def main() -> None:
    if sys.argv[1:2] == ["campaign"]:
        from attnfuzz._campaign.command import campaign

        sys.exit(campaign(sys.argv[2:]))
    os.environ["ATTNFUZZ_PYTHON"] = sys.executable
    become_program(sys.argv[1:])


if __name__ == "__main__":
    main()
