"""Keeps a process that a subject forks from going on as if it were the worker."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def ending_forked_children() -> Iterator[None]:
    """A child that leaves the block exits, with the status that it would have at the end of a program."""
    worker, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == worker:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            status = 1
            traceback.print_exc()
    finally:
        if os.getpid() != worker:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(status)
