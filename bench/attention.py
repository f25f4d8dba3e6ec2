#!/usr/bin/env python3
"""Times the bundled kernels beside PyTorch's FlashAttention-2 and cuDNN, and checks that they agree.

Exits with 1 if outputs differ or a kernel falls short of its target. See docs/kernels.md.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

ROOT = Path(__file__).resolve().parent.parent
Q_HEADS = 32
KV_HEADS = 8
PAGE_SIZE = 16
WORKSPACE_BYTES = 64 << 20
ROUNDS = 15
CALLS_PER_ROUND = 5
# Of the difference's norm over the peer's. Two right bf16 kernels differ by a few thousandths.
AGREEMENT = 1e-2
COLUMNS = ["Work", "Batch x Lq x Lk, D", "Ours", "FA-2", "cuDNN", "Over FA-2", "Over cuDNN", "Difference"]

Run = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Shape:
    batch: int
    q_len: int
    kv_len: int
    head_size: int

    @property
    def is_decode(self) -> bool:
        return self.q_len == 1

    @property
    def target(self) -> float:
        """The least speed allowed, over FlashAttention-2's."""
        return 1.0 if self.is_decode else 0.8

    def rate(self, seconds: float) -> str:
        per_head = self.batch * self.kv_len * self.head_size / seconds / 1e12
        if self.is_decode:
            return f"{2 * 2 * KV_HEADS * per_head:.2f} TB/s"  # K and V, at 2 bytes an element
        return f"{2 * Q_HEADS * self.q_len * per_head:.0f} TFLOP/s"


SHAPES = [
    Shape(16, 1024, 1024, 128),
    Shape(4, 4096, 4096, 128),
    Shape(1, 16384, 16384, 128),
    Shape(4, 4096, 4096, 64),
    Shape(64, 1, 4096, 128),
    Shape(256, 1, 1024, 128),
    Shape(1, 1, 131072, 128),
]


class BenchCall(ctypes.Structure):
    """As in bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "cu_seqlens_q", "seqused_k")),
        *((name, ctypes.c_void_p) for name in ("block_table", "workspace", "stream")),
        ("workspace_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("batch", "q_len", "kv_len", "q_heads", "kv_heads")),
        *((name, ctypes.c_int) for name in ("head_size", "page_size", "decode")),
    )


@dataclass(frozen=True)
class Inputs:
    """Each is [batch, token, head, column]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def random_inputs(shape: Shape) -> Inputs:
    def normal(tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(shape.batch, tokens, heads, shape.head_size, dtype=torch.bfloat16, device="cuda")

    return Inputs(
        normal(shape.q_len, Q_HEADS), normal(shape.kv_len, KV_HEADS), normal(shape.kv_len, KV_HEADS)
    )


def bundled(library: ctypes.CDLL, shape: Shape, inputs: Inputs) -> Run:
    table = torch.randperm(shape.batch * shape.kv_len // PAGE_SIZE, dtype=torch.int32, device="cuda")

    def paged(dense: torch.Tensor) -> torch.Tensor:
        return dense.view(-1, PAGE_SIZE, KV_HEADS, shape.head_size)[table.argsort()]

    tensors = {
        "q": inputs.q,
        "k": paged(inputs.k),
        "v": paged(inputs.v),
        "out": torch.full_like(inputs.q, torch.nan),
        "cu_seqlens_q": torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda") * shape.q_len,
        "seqused_k": torch.full((shape.batch,), shape.kv_len, dtype=torch.int32, device="cuda"),
        "block_table": table,
        "workspace": torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"),
    }
    call = BenchCall(
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        **vars(shape),
        workspace_bytes=WORKSPACE_BYTES,
        q_heads=Q_HEADS,
        kv_heads=KV_HEADS,
        page_size=PAGE_SIZE,
        decode=shape.is_decode,
    )

    def run() -> torch.Tensor:
        call.stream = torch.cuda.current_stream().cuda_stream
        if library.attnfuzz_bench_run(ctypes.byref(call)) != 0:
            raise RuntimeError(f"the kernel did not run on {shape}")
        return tensors["out"]

    return run


def peer(backend: SDPBackend, shape: Shape, inputs: Inputs) -> Run:
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            # PyTorch's causal mask is aligned top-left, and a decode's one row sees every key.
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=not shape.is_decode, enable_gqa=True
            )
        return out.transpose(1, 2)

    return run


def median_seconds(runs: list[Run]) -> list[float]:
    """Replays graphs, to leave the host out, and by turns, so that all meet the same clock speeds."""
    graphs = [torch.cuda.CUDAGraph() for _ in runs]
    for graph, run in zip(graphs, runs, strict=True):
        with torch.cuda.graph(graph):
            for _ in range(CALLS_PER_ROUND):
                run()
    samples: list[list[float]] = [[] for _ in runs]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for graph, times in zip(graphs, samples, strict=True):
            graph.replay()  # Warms up, and keeps the GPU busy while the timed replay is queued.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / CALLS_PER_ROUND)
    return [statistics.median(times) for times in samples]


def difference(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def measure(libraries: list[ctypes.CDLL], shape: Shape) -> bool:
    """Prints a row for each library, and says whether all of them passed."""
    inputs = random_inputs(shape)
    peers = [
        peer(backend, shape, inputs) for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
    ]
    ours = [bundled(library, shape, inputs) for library in libraries]
    differences = [max(difference(run(), other()) for other in peers) for run in ours]
    flash, cudnn, *times = median_seconds(peers + ours)
    passed = True
    for seconds, error in zip(times, differences, strict=True):
        cells = [
            "Decode" if shape.is_decode else "Prefill",
            f"{shape.batch} x {shape.q_len:,} x {shape.kv_len:,}, {shape.head_size}",
            *(shape.rate(time) for time in (seconds, flash, cudnn)),
            *(f"{time / seconds:.2f}" for time in (flash, cudnn)),
            f"{error:.1e}",
        ]
        print_row(cells)
        passed &= error <= AGREEMENT and flash / seconds >= shape.target
    return passed


def build_library() -> Path:
    for arguments in (
        ["--preset", "default"],
        ["--build", "--preset", "default", "--target", "attnfuzz_bench"],
    ):
        subprocess.run(["cmake", *arguments], cwd=ROOT, check=True, stdout=sys.stderr)
    return ROOT / "build/default/bench/libattnfuzz_bench.so"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "library", nargs="*", type=Path, help="builds to compare, a row each (default: build one)"
    )
    paths = parser.parse_args().library
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    libraries = [ctypes.CDLL(str(path.resolve())) for path in paths or [build_library()]]
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", end="")
    print(f", cuDNN {torch.backends.cudnn.version()}\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    results = [measure(libraries, shape) for shape in SHAPES]
    if not all(results):
        print("Outputs differ, or a kernel is under its target.", file=sys.stderr)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
