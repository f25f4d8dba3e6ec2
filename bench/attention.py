"""Times the bundled kernels against public ones."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from calls import Batch, Call, Run, median_seconds
from rows import Row
from torch.nn.attention import SDPBackend

AGREEMENT = 1e-2

PREFILLS = [
    Batch.even(16, 1024, 1024),
    Batch.even(4, 4096, 4096),
    Batch.even(1, 16384, 16384),
    Batch.even(4, 4096, 4096, 64),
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

    def peer_on(self, call: Call, library: ctypes.CDLL) -> Run:
        if self.batch.fp8:
            return call.bundled(library)
        if self.peer == "FlexAttention":
            return call.flex()
        if self.peer == "`varlen_attn`":
            return call.varlen()
        return call.sdpa(SDPBackend.CUDNN_ATTENTION if self.peer == "cuDNN" else SDPBackend.FLASH_ATTENTION)


CONTESTS = [
    *(Contest("Prefill", batch, "cuDNN", 0.9) for batch in PREFILLS),
    *(Contest("Prefill, options", replace(batch, options=True), "FlexAttention", 1.2) for batch in PREFILLS),
    *(Contest("Prefill, portable", batch, "FA-2", 0.8, portable=True) for batch in PREFILLS),
    *(Contest("Decode", Batch.even(count, 1, keys), "FA-2", 1.0) for count, keys in CACHES),
    *(
        Contest("Decode", Batch.even(count, rows, keys), "cuDNN", 0.95)
        for rows in (1, 4)
        for count, keys in CACHES
    ),
    *(
        Contest("Decode, FP8", replace(Batch.even(count, rows, keys), fp8=True), "ours on bf16", 1.6)
        for rows in (1, 4)
        for count, keys in CACHES
    ),
    Contest("Mixed", MIXED, "`varlen_attn`", 1.5),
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
        peer = contest.peer_on(call, libraries[0])
        ours = [call.bundled(library, contest.portable, batch.fp8) for library in libraries]
        for run in ours:
            if not (difference := call.difference(run(), peer())) <= AGREEMENT:
                raise RuntimeError(f"{contest.work}, {batch}: the outputs differ by {difference:.1e}")
        theirs, *times = median_seconds([peer, *ours])
        for seconds in times:
            against = f"{contest.peer}: {batch.rate(theirs)}"
            rate = batch.rate(seconds, 1 if batch.fp8 else 2)
            yield Row.ratio(contest.work, str(batch), rate, against, theirs / seconds, contest.target)
