"""One causal call, as the bundled kernels take it, and how calls are timed."""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import torch

Q_HEADS = 32
KV_HEADS = 8
SOFTCAP = 30.0
TEMPERATURE_LEN = 512
DESCALE = 2**-6
WORKSPACE_BYTES = 512 << 20
ROUNDS = 15
CALLS_PER_ROUND = 5

Results = TypeVar("Results")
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
    q_heads: int = Q_HEADS
    kv_heads: int = KV_HEADS

    @staticmethod
    def even(requests: int, q_len: int, kv_len: int, **others: Any) -> "Batch":
        return Batch((q_len,) * requests, (kv_len,) * requests, **others)

    @property
    def v_size(self) -> int:
        """In absorbed MLA, V is the first 512 of K's 576 columns."""
        return min(self.head_size, 512)

    def __str__(self) -> str:
        lengths = f"{len(self.q_lens)} x {self.q_lens[0]:,} x {self.kv_lens[0]:,}"
        if len({*zip(self.q_lens, self.kv_lens, strict=True)}) > 1:
            lengths = f"{len(self.q_lens)} requests"
        return f"{lengths}, {self.q_heads}/{self.kv_heads} heads of {self.head_size}"


class BenchCall(ctypes.Structure):
    """This must match the struct in kernel_bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "cu_seqlens_q", "seqused_k")),
        *((name, ctypes.c_void_p) for name in ("block_table", "slopes", "host_cu_seqlens_q")),
        *((name, ctypes.c_void_p) for name in ("host_seqused_k", "workspace", "stream")),
        ("workspace_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("batch", "total_q", "max_q_len", "max_kv_len", "q_heads")),
        *((name, ctypes.c_int) for name in ("kv_heads", "head_size", "v_size", "page_size", "table_width")),
        *((name, ctypes.c_int) for name in ("temperature_len", "portable")),
        ("softcap", ctypes.c_float),
        ("descale", ctypes.c_void_p),
    )


def starts(lengths: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    return (values / DESCALE).to(torch.float8_e4m3fn)


def bridged(
    function: Callable[[Any], int], call: ctypes.Structure, size: object, results: Callable[[], Results]
) -> Callable[[], Results]:
    """Wraps a function of kernel_bridge.cpp. `results` must keep alive the tensors that `call` points to."""

    def run() -> Results:
        call.stream = torch.cuda.current_stream().cuda_stream
        if function(ctypes.byref(call)) != 0:
            raise RuntimeError(f"the kernel did not run on {size}")
        return results()

    return run


class Call:
    """Normal bf16 values for a batch whose keys fill whole pages."""

    def __init__(self, batch: Batch) -> None:
        def normal(tokens: int, heads: int) -> torch.Tensor:
            return torch.randn(tokens, heads, batch.head_size, dtype=torch.bfloat16, device="cuda")

        self.batch = batch
        self.q = normal(sum(batch.q_lens), batch.q_heads)
        self.k, self.v = (normal(sum(batch.kv_lens), batch.kv_heads) for _ in range(2))
        if batch.fp8:
            self.k, self.v = (to_fp8(one).bfloat16() * DESCALE for one in (self.k, self.v))
        self.slopes = torch.exp2(-8 * torch.arange(1, batch.q_heads + 1, device="cuda") / batch.q_heads)
        pages = torch.randperm(sum(batch.kv_lens) // batch.page_size, dtype=torch.int32)
        rows = pages.split([keys // batch.page_size for keys in batch.kv_lens])
        self.table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).cuda()
        self.k_pages, self.v_pages = (
            one.unflatten(0, (-1, batch.page_size))[pages.argsort()] for one in (self.k, self.v)
        )
        if batch.v_size < batch.head_size:
            self.v_pages = self.k_pages
        self.seqused_k = torch.tensor(batch.kv_lens, dtype=torch.int32, device="cuda")

    def bundled(self, library: ctypes.CDLL, portable: bool = False, fp8: bool = False) -> Run:
        """Runs a bundled kernel on the permuted pages."""
        batch = self.batch
        host = {"cu_seqlens_q": starts(batch.q_lens), "seqused_k": self.seqused_k.cpu()}
        tensors = {
            "q": self.q,
            "k": self.k_pages,
            "v": self.v_pages,
            "out": self.q.new_full((*self.q.shape[:2], batch.v_size), torch.nan),
            "block_table": self.table,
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
            q_heads=batch.q_heads,
            kv_heads=batch.kv_heads,
            head_size=batch.head_size,
            v_size=batch.v_size,
            page_size=batch.page_size,
            table_width=self.table.shape[1],
            temperature_len=TEMPERATURE_LEN * batch.options,
            softcap=SOFTCAP * batch.options,
            portable=portable,
        )

        return bridged(library.attnfuzz_bench_run, call, batch, lambda: tensors["out"])


def check_agreement(what: str, got: torch.Tensor, expected: torch.Tensor, limit: float = 1e-2) -> None:
    """Two correct bf16 kernels differ by a few thousandths of the norm."""
    difference = float((got.float() - expected.float()).norm() / expected.float().norm())
    if not difference <= limit:
        raise RuntimeError(f"{what}: the results differ by {difference:.1e}")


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
