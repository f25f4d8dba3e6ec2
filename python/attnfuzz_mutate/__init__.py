"""Makes small mechanical changes to a kernel's source, and tells which of them its gate misses."""


class NoResult(Exception):
    """The run cannot produce a result. The message is written for the user."""
