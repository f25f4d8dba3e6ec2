"""Times the bundled backward kernel against those of FlashAttention-2 and cuDNN."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from calls import KV_HEADS, Q_HEADS, bridged, check_agreement, median_seconds, starts
from rows import Row

TARGETS = {"FA-2": 0.9, "cuDNN": 0.8}
"""They are for the default mode. The one against cuDNN is only for heads of 128."""

Gradients = Callable[[], Sequence[torch.Tensor]]
"""A run returns dQ, dK and dV as [requests, heads, tokens, columns]."""


@dataclass(frozen=True)
class Shape:
    requests: int
    q_len: int
    kv_len: int
    head_size: int = 128
    q_heads: int = Q_HEADS
    kv_heads: int = KV_HEADS

    def __str__(self) -> str:
        heads = "" if self.q_heads == Q_HEADS else f", {self.q_heads}/{self.kv_heads} heads"
        return f"{self.requests} x {self.q_len:,} x {self.kv_len:,}, {self.head_size}{heads}"

    def rate(self, seconds: float) -> str:
        """Counts five products over the visible pairs, however many a kernel computes."""
        pairs = self.requests * self.q_heads * self.q_len * (self.kv_len - self.q_len / 2)
        return f"{10 * pairs * self.head_size / seconds / 1e12:.0f} TFLOP/s"


SHAPES = [
    Shape(16, 1024, 1024),
    Shape(4, 4096, 4096),
    Shape(4, 4096, 4096, 64),
    Shape(4, 4096, 4096, 256, 16, 2),
    Shape(1, 16384, 16384),
    Shape(1, 2048, 32768),
    Shape(64, 128, 128),
]


class BenchBackward(ctypes.Structure):
    """This must match the struct in kernel_bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "lse", "dout", "dq", "dk", "dv")),
        *((name, ctypes.c_void_p) for name in ("cu_seqlens_q", "cu_seqlens_k", "workspace", "stream")),
        ("workspace_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("batch", "q_len", "kv_len", "q_heads", "kv_heads")),
        *((name, ctypes.c_int) for name in ("head_size", "deterministic")),
    )


class BackwardCall:
    """A causal call on normal bf16 values. Heads lie within tokens, so FlashAttention copies no tensor."""

    def __init__(self, shape: Shape) -> None:
        def normal(tokens: int, heads: int) -> torch.Tensor:
            size = (shape.requests, tokens, heads, shape.head_size)
            return torch.randn(size, dtype=torch.bfloat16, device="cuda").transpose(1, 2)

        self.shape = shape
        self.q, self.dout = (normal(shape.q_len, shape.q_heads) for _ in range(2))
        self.k, self.v = (normal(shape.kv_len, shape.kv_heads) for _ in range(2))
        # Unlike scaled_dot_product_attention, this operator aligns its mask at the bottom right.
        self.saved = torch.ops.aten._scaled_dot_product_flash_attention(self.q, self.k, self.v, 0.0, True)

    def flash(self) -> Gradients:
        out, lse, *lengths, seed, offset, _ = self.saved
        return lambda: torch.ops.aten._scaled_dot_product_flash_attention_backward(
            self.dout, self.q, self.k, self.v, out, lse, *lengths, 0.0, True, seed, offset
        )

    def cudnn(self) -> Gradients:
        """Its mask is aligned at the top left, so it computes the same function only on square requests."""
        out, lse, *lengths, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            self.q, self.k, self.v, None, True, 0.0, True
        )
        return lambda: torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            self.dout, self.q, self.k, self.v, out, lse, seed, offset, None, *lengths, 0.0, True
        )

    def bundled(self, library: ctypes.CDLL, deterministic: bool) -> Gradients:
        shape = self.shape
        out, lse = self.saved[:2]
        inputs = {"q": self.q, "k": self.k, "v": self.v}
        gradients = {f"d{name}": torch.full_like(tensor, torch.nan) for name, tensor in inputs.items()}
        # Each row needs a float for each column of dQ, and 8 more.
        workspace = torch.full((lse.numel(), shape.head_size + 8), torch.nan, device="cuda")
        tensors = {
            **inputs,
            **gradients,
            "out": out,
            "lse": lse.transpose(0, 1).contiguous(),
            "dout": self.dout,
            "cu_seqlens_q": starts((shape.q_len,) * shape.requests).cuda(),
            "cu_seqlens_k": starts((shape.kv_len,) * shape.requests).cuda(),
            "workspace": workspace,
        }
        call = BenchBackward(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            workspace_bytes=workspace.nbytes,
            batch=shape.requests,
            q_len=shape.q_len,
            kv_len=shape.kv_len,
            q_heads=shape.q_heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            deterministic=deterministic,
        )

        return bridged(
            library.attnfuzz_bench_backward, call, shape, lambda: [tensors[name] for name in gradients]
        )


def backward_rows(paths: list[Path]) -> Iterator[Row]:
    """Yields a row for each shape, library and mode, and one that compares the default mode with cuDNN."""
    if not torch.cuda.is_available():
        yield Row.needs_gpu("Backward")
        return
    libraries = [ctypes.CDLL(str(path.resolve())) for path in paths]
    for shape in SHAPES:
        call = BackwardCall(shape)
        peers = {"FA-2": call.flash()}
        if shape.q_len == shape.kv_len and shape.head_size <= 128:
            peers["cuDNN"] = call.cudnn()
        ours = [call.bundled(library, mode) for library in libraries for mode in (False, True)]
        for run in ours:
            for peer in peers.values():
                for name, got, expected in zip(("dQ", "dK", "dV"), run(), peer(), strict=True):
                    check_agreement(f"Backward, {shape}, {name}", got, expected)
        times = median_seconds([*peers.values(), *ours])
        theirs = dict(zip(peers, times, strict=False))
        for atomic, deterministic in zip(times[len(peers) :: 2], times[len(peers) + 1 :: 2], strict=True):
            contests = [("Backward", atomic, name) for name in peers]
            for work, seconds, name in [*contests, ("Backward, deterministic", deterministic, "FA-2")]:
                cells = (work, str(shape), shape.rate(seconds), f"{name}: {shape.rate(theirs[name])}")
                has_target = work == "Backward" and (name == "FA-2" or shape.head_size == 128)
                least = TARGETS[name] if has_target else None
                yield Row.ratio(*cells, theirs[name] / seconds, least)
