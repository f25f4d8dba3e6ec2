"""A test oracle and fuzzer for LLM attention kernels, with no tolerance to tune."""

from attnfuzz._check import Failed, NoVerdict, Report, check
from attnfuzz._core import version as __version__
from attnfuzz._ops.attention.call import Call, Capacities
from attnfuzz._ops.attention.reference import Reference, Tally, assert_attention, reference
from attnfuzz._ops.attention.subject import subject
from attnfuzz._ops.delta.call import Delta
from attnfuzz._ops.delta.subject import delta_rule
from attnfuzz._ops.merge import Merge, merger
from attnfuzz._ops.planner import Batch, Piece, Split, planner
from attnfuzz._program import get_include
from attnfuzz._watch.calls import Calls, WatchedCall, watch
from attnfuzz._worker.interpreter import interpret_triton

__all__ = [
    "Batch",
    "Call",
    "Calls",
    "Capacities",
    "Delta",
    "Failed",
    "Merge",
    "NoVerdict",
    "Piece",
    "Reference",
    "Report",
    "Split",
    "Tally",
    "WatchedCall",
    "__version__",
    "assert_attention",
    "check",
    "delta_rule",
    "get_include",
    "interpret_triton",
    "merger",
    "planner",
    "reference",
    "subject",
    "watch",
]
