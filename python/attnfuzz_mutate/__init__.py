"""Makes small mechanical changes to a kernel's source, and tells which of them its gate misses."""


class Trouble(Exception):
    """Something that keeps a run from having a result. The message is for the user."""
