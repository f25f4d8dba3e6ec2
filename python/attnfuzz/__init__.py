"""A test oracle and fuzzer for LLM attention kernels, with no tolerance to tune."""

from attnfuzz._call import Call, Capacities
from attnfuzz._check import Failed, NoVerdict, Report, check
from attnfuzz._core import version as __version__
from attnfuzz._merge import Merge, merger
from attnfuzz._planner import Batch, Piece, Split
from attnfuzz._reference import Reference, Tally, assert_attention, reference
from attnfuzz._subject import planner, subject

__all__ = [
    "Batch",
    "Call",
    "Capacities",
    "Failed",
    "Merge",
    "NoVerdict",
    "Piece",
    "Reference",
    "Report",
    "Split",
    "Tally",
    "__version__",
    "assert_attention",
    "check",
    "merger",
    "planner",
    "reference",
    "subject",
]
