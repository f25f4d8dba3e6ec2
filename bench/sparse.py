"""Times the bundled kernel for sparse MLA against FlashMLA's."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from calls import Run, bridged, check_agreement, median_seconds, starts
from rows import Row

TARGET = 0.7
HEADS = 128
SIZE = 576
V_SIZE = 512
WIDTH = 2048
PAGE_SIZE = 64
SCALED_BLOCK = 128


class Shape(NamedTuple):
    requests: int
    q_len: int
    kv_len: int
    is_decode: bool
    """A decode reads pages of FlashMLA's FP8 format, and a prefill reads packed keys in bf16."""

    def __str__(self) -> str:
        lengths = f"{self.requests} x {self.q_len:,} x {self.kv_len:,}"
        return f"{lengths}, the top {WIDTH:,}, {HEADS}/1 heads of {SIZE}"


SHAPES = [Shape(1, 4096, 8192, False), Shape(1, 4096, 65536, False), Shape(128, 2, 8192, True)]


class BenchSparse(ctypes.Structure):
    """This must match the struct in kernel_bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "kv", "out", "lse", "max_logits", "indices")),
        *((name, ctypes.c_void_p) for name in ("cu_seqlens_q", "cu_seqlens_k", "stream")),
        *((name, ctypes.c_int) for name in ("batch", "q_len", "kv_len", "heads", "width", "page_size")),
    )


def _quantised(keys: torch.Tensor) -> torch.Tensor:
    """Returns 656 bytes for each key: its codes, their scales, and its last columns in bf16."""
    blocks = keys[:, :V_SIZE].float().unflatten(1, (-1, SCALED_BLOCK))
    scales = (blocks.abs().amax(2) / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
    return torch.cat([part.contiguous().view(torch.uint8) for part in (codes, scales, keys[:, V_SIZE:])], 1)


class SparseCall:
    """Normal values, and lists of distinct keys of each row's own request in a random order."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.q = torch.randn(shape.requests * shape.q_len, HEADS, SIZE, dtype=torch.bfloat16, device="cuda")
        keys = torch.randn(shape.requests * shape.kv_len, SIZE, dtype=torch.bfloat16, device="cuda")
        self.kv = _quantised(keys) if shape.is_decode else keys
        chosen = torch.rand(shape.requests, shape.q_len, shape.kv_len, device="cuda").topk(WIDTH).indices
        self.indices = (chosen + shape.kv_len * torch.arange(shape.requests).cuda()[:, None, None]).int()

    def flash_mla(self) -> Run:
        from vllm.third_party.flashmla import flash_mla_interface as peer

        if not self.shape.is_decode:
            lists = self.indices.view(-1, 1, WIDTH)
            return lambda: peer.flash_mla_sparse_fwd(self.q, self.kv[:, None], lists, SIZE**-0.5)[0]
        schedule, _ = peer.get_mla_metadata()
        q = self.q.unflatten(0, (self.shape.requests, -1))
        pages = self.kv.unflatten(0, (-1, PAGE_SIZE, 1))
        return lambda: peer.flash_mla_with_kvcache(
            q, pages, None, None, V_SIZE, schedule, is_fp8_kvcache=True, indices=self.indices
        )[0].flatten(0, 1)

    def bundled(self, library: ctypes.CDLL) -> Run:
        """Asks for the same results as FlashMLA gives, so a prefill also returns the largest scores."""
        shape = self.shape
        statistics = ("lse",) if shape.is_decode else ("lse", "max_logits")
        tensors = {
            "q": self.q,
            "kv": self.kv,
            "out": self.q.new_full((*self.q.shape[:2], V_SIZE), torch.nan),
            **{name: torch.empty(self.q.shape[:2], device="cuda") for name in statistics},
            "indices": self.indices,
            "cu_seqlens_q": starts((shape.q_len,) * shape.requests).cuda(),
            "cu_seqlens_k": starts((shape.kv_len,) * shape.requests).cuda(),
        }
        call = BenchSparse(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            batch=shape.requests,
            q_len=shape.q_len,
            kv_len=shape.kv_len,
            heads=HEADS,
            width=WIDTH,
            page_size=PAGE_SIZE * shape.is_decode,
        )

        return bridged(library.attnfuzz_bench_sparse, call, shape, lambda: tensors["out"])


def sparse_rows(paths: list[Path]) -> Iterator[Row]:
    """Yields a row for each shape and library."""
    if not torch.cuda.is_available():
        yield Row.needs_gpu("Sparse MLA")
        return
    libraries = [ctypes.CDLL(str(path.resolve())) for path in paths]
    for shape in SHAPES:
        work = "Sparse MLA decode, FP8" if shape.is_decode else "Sparse MLA prefill"
        call = SparseCall(shape)
        peer, ours = call.flash_mla(), [call.bundled(library) for library in libraries]
        for run in ours:
            check_agreement(f"{work}, {shape}", run(), peer())
        theirs, *times = median_seconds([peer, *ours])
        for seconds in times:
            yield Row.timed(work, str(shape), seconds, "FlashMLA", theirs, TARGET)
