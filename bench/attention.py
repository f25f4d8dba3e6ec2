"""Times the bundled kernels against public ones."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from calls import Batch, Call, check_agreement, median_seconds
from peers import PEERS
from rows import Row

PREFILLS = [
    Batch.even(16, 1024, 1024),
    Batch.even(4, 4096, 4096),
    Batch.even(1, 16384, 16384),
    Batch.even(4, 4096, 4096, head_size=64),
]
CACHES = [(64, 4096), (256, 1024), (1, 131072)]
# This has 56 decodes and 8 drafts, of which the n-th has 32,768 / n keys, and three prefills.
MIXED = Batch(
    (*[1] * 56, *[4] * 8, 2048, 512, 128),
    (*(2048 // n * 16 for n in range(1, 65)), 4096, 512, 8192),
)


@dataclass(frozen=True)
class Contest:
    work: str
    batch: Batch
    peer: str
    target: float
    """The lowest ratio of our speed to the peer's that is allowed."""
    portable: bool = False


LARGE_HEADS: dict[str, Any] = {"head_size": 256, "q_heads": 16, "kv_heads": 2}
ABSORBED: dict[str, Any] = {"head_size": 576, "kv_heads": 1, "page_size": 64}

CONTESTS = [
    *(Contest("Long prefill", batch, "FA-3", 1.07) for batch in [*PREFILLS, Batch.even(1, 2048, 32768)]),
    *(Contest("Long prefill", batch, "cuDNN", 0.9) for batch in PREFILLS),
    Contest("Short prompts", Batch.even(64, 128, 128), "FA-3", 1.0),
    *(Contest("Decode", Batch.even(count, 1, keys), "FA-3", 1.0) for count, keys in [*CACHES, (8, 1024)]),
    *(Contest("Decode", Batch.even(count, 1, keys), "cuDNN", 0.95) for count, keys in CACHES),
    *(
        Contest("Drafts", Batch.even(*lengths), "FA-3", 1.0)
        for lengths in ((64, 4, 4096), (64, 16, 4096), (1, 4, 131072))
    ),
    Contest("Drafts", Batch.even(64, 4, 4096, q_heads=64, kv_heads=4), "FA-3", 1.0),
    Contest("Mixed", MIXED, "FA-3", 1.0),
    Contest("Long prefill", Batch.even(4, 4096, 4096, **LARGE_HEADS), "FA-3", 0.9),
    Contest("Mixed", replace(MIXED, **LARGE_HEADS), "FA-3", 0.9),
    *(
        Contest("Absorbed MLA", Batch.even(64, rows, 4096, q_heads=heads, **ABSORBED), "FlashMLA", 0.9)
        for rows, heads in ((1, 16), (1, 128), (2, 128))
    ),
    *(Contest("Prefill, options", replace(batch, options=True), "FlexAttention", 1.2) for batch in PREFILLS),
    *(Contest("Prefill, portable", batch, "FA-2", 0.8, portable=True) for batch in PREFILLS),
    *(
        Contest("Decode, FP8", Batch.even(count, rows, keys, fp8=True), "ours on bf16", 1.6)
        for rows in (1, 4)
        for count, keys in CACHES
    ),
]


def kernel_rows(paths: list[Path]) -> Iterator[Row]:
    """Yields a row for each contest and library."""
    if not torch.cuda.is_available():
        yield Row.needs_gpu("Prefill, decode and a mixed batch")
        return
    libraries = [ctypes.CDLL(str(path.resolve())) for path in paths]
    for contest in CONTESTS:
        batch = contest.batch
        call = Call(batch)
        peer = call.bundled(libraries[0]) if batch.fp8 else PEERS[contest.peer](call)
        ours = [call.bundled(library, contest.portable, batch.fp8) for library in libraries]
        for run in ours:
            check_agreement(f"{contest.work}, {batch}", run(), peer())
        theirs, *times = median_seconds([peer, *ours])
        for seconds in times:
            yield Row.timed(contest.work, str(batch), seconds, contest.peer, theirs, contest.target)
