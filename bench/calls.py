"""One causal call, as the bundled kernels and their peers take it, and how calls are timed."""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Q_HEADS = 32
KV_HEADS = 8
SOFTCAP = 30.0
TEMPERATURE_LEN = 512
DESCALE = 2**-6
WORKSPACE_BYTES = 64 << 20
ROUNDS = 15
CALLS_PER_ROUND = 5

Run = Callable[[], torch.Tensor]
"""A run returns the output as [tokens, heads, columns]."""


@dataclass(frozen=True)
class Batch:
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    head_size: int = 128
    options: bool = False
    """Whether the call has ALiBi, a soft cap and a temperature."""
    page_size: int = 16
    fp8: bool = False
    """K and V have values that e4m3 holds, once they are divided by DESCALE."""

    @staticmethod
    def even(requests: int, q_len: int, kv_len: int, head_size: int = 128) -> "Batch":
        return Batch((q_len,) * requests, (kv_len,) * requests, head_size)

    def __str__(self) -> str:
        if len({*zip(self.q_lens, self.kv_lens, strict=True)}) > 1:
            return f"{len(self.q_lens)} requests, {sum(self.q_lens):,} rows, {sum(self.kv_lens):,} keys"
        return f"{len(self.q_lens)} x {self.q_lens[0]:,} x {self.kv_lens[0]:,}, {self.head_size}"

    def rate(self, seconds: float, element_bytes: int = 2) -> str:
        columns = sum(self.kv_lens) * self.head_size / seconds / 1e12
        if max(self.q_lens) <= 4:
            return f"{2 * element_bytes * KV_HEADS * columns:.2f} TB/s"  # K and V
        if self.q_lens == self.kv_lens:
            return f"{2 * Q_HEADS * self.q_lens[0] * columns:.0f} TFLOP/s"
        return f"{seconds * 1e3:.2f} ms"


class BenchCall(ctypes.Structure):
    """This must match the struct in kernel_bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "cu_seqlens_q", "seqused_k")),
        *((name, ctypes.c_void_p) for name in ("block_table", "slopes", "host_cu_seqlens_q")),
        *((name, ctypes.c_void_p) for name in ("host_seqused_k", "workspace", "stream")),
        ("workspace_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("batch", "total_q", "max_q_len", "max_kv_len", "q_heads")),
        *((name, ctypes.c_int) for name in ("kv_heads", "head_size", "page_size", "table_width")),
        *((name, ctypes.c_int) for name in ("temperature_len", "portable")),
        ("softcap", ctypes.c_float),
        ("descale", ctypes.c_void_p),
    )


def starts(lengths: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    return (values / DESCALE).to(torch.float8_e4m3fn)


class Call:
    """Normal bf16 values for a batch whose keys fill whole pages."""

    def __init__(self, batch: Batch) -> None:
        def normal(tokens: int, heads: int) -> torch.Tensor:
            return torch.randn(tokens, heads, batch.head_size, dtype=torch.bfloat16, device="cuda")

        self.batch = batch
        self.q = normal(sum(batch.q_lens), Q_HEADS)
        self.k, self.v = (normal(sum(batch.kv_lens), KV_HEADS) for _ in range(2))
        if batch.fp8:
            self.k, self.v = (to_fp8(one).bfloat16() * DESCALE for one in (self.k, self.v))
        self.slopes = torch.exp2(-8 * torch.arange(1, Q_HEADS + 1, device="cuda") / Q_HEADS)

    def bundled(self, library: ctypes.CDLL, portable: bool = False, fp8: bool = False) -> Run:
        """Runs a bundled kernel on a cache whose pages are permuted."""
        batch, size = self.batch, self.batch.page_size
        pages = torch.randperm(sum(batch.kv_lens) // size, dtype=torch.int32)
        rows = pages.split([keys // size for keys in batch.kv_lens])
        table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        host = {
            "cu_seqlens_q": starts(batch.q_lens),
            "seqused_k": torch.tensor(batch.kv_lens, dtype=torch.int32),
        }
        tensors = {
            "q": self.q,
            "k": self.k.unflatten(0, (-1, size))[pages.argsort()],
            "v": self.v.unflatten(0, (-1, size))[pages.argsort()],
            "out": torch.full_like(self.q, torch.nan),
            "block_table": table.cuda(),
            "workspace": torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"),
            **{name: tensor.cuda() for name, tensor in host.items()},
            **{f"host_{name}": tensor for name, tensor in host.items()},
            **({"slopes": self.slopes} if batch.options else {}),
        }
        if fp8:
            tensors |= {name: to_fp8(tensors[name]) for name in ("k", "v")}
            tensors["descale"] = torch.tensor(DESCALE, device="cuda")
        call = BenchCall(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            workspace_bytes=WORKSPACE_BYTES,
            batch=len(batch.q_lens),
            total_q=sum(batch.q_lens),
            max_q_len=max(batch.q_lens),
            max_kv_len=max(batch.kv_lens),
            q_heads=Q_HEADS,
            kv_heads=KV_HEADS,
            head_size=batch.head_size,
            page_size=size,
            table_width=table.shape[1],
            temperature_len=TEMPERATURE_LEN * batch.options,
            softcap=SOFTCAP * batch.options,
            portable=portable,
        )

        def run() -> torch.Tensor:
            call.stream = torch.cuda.current_stream().cuda_stream
            if library.attnfuzz_bench_run(ctypes.byref(call)) != 0:
                raise RuntimeError(f"the kernel did not run on {batch}")
            return tensors["out"]

        return run

    def _dense(self) -> list[torch.Tensor]:
        requests = len(self.batch.q_lens)
        return [one.unflatten(0, (requests, -1)).transpose(1, 2) for one in (self.q, self.k, self.v)]

    def sdpa(self, backend: SDPBackend) -> Run:
        """PyTorch's causal mask is aligned top-left, so drafts get none, and only their last row compares."""
        q, k, v = self._dense()

        def run() -> torch.Tensor:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, is_causal=q.shape[2] == k.shape[2], enable_gqa=True
                )
            return out.transpose(1, 2).flatten(0, 1)

        return run

    def flex(self) -> Run:
        """Runs with all three options. Temperatures come from a table, which is quicker than logarithms."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        q, k, v = self._dense()
        length = q.shape[2]
        positions = torch.arange(length, device="cuda").clamp(min=TEMPERATURE_LEN)
        gains = SOFTCAP * positions.log2() / torch.tensor(TEMPERATURE_LEN).log2()
        slopes = self.slopes

        def scored(score: Any, request: Any, head: Any, row: Any, key: Any) -> Any:
            return torch.tanh(score * (1 / SOFTCAP)) * gains[row] - slopes[head] * (row - key)

        mask = create_block_mask(lambda request, head, row, key: key <= row, None, None, length, length)
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        return lambda: compiled(q, k, v, scored, mask, enable_gqa=True).transpose(1, 2).flatten(0, 1)

    def varlen(self) -> Run:
        from torch.nn.attention.varlen import varlen_attn

        lengths = (self.batch.q_lens, self.batch.kv_lens)
        cumulative = [starts(one).cuda() for one in lengths]
        return lambda: varlen_attn(
            self.q, self.k, self.v, *cumulative, *map(max, lengths), window_size=(-1, 0)
        )

    def difference(self, got: torch.Tensor, expected: torch.Tensor) -> float:
        """Returns the relative error in norm. Two correct bf16 kernels differ by a few thousandths."""
        drafts = max(self.batch.q_lens)
        rows = slice(drafts - 1, None, drafts) if drafts <= 4 else slice(None)
        return float((got[rows].float() - expected[rows].float()).norm() / expected[rows].float().norm())


def median_seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Replays graphs to leave out the host's time, and alternates them so that all see the same clocks."""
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
