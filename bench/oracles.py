"""Times the fp64 oracles, which also compute bounds and a verdict, against PyTorch's fp64 attention."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from calls import KV_HEADS, Q_HEADS
from rows import Row
from torch.nn.functional import scaled_dot_product_attention

HEAD_SIZE = 128
ROUNDS = 5
LONGEST = 131_072
MOST_GIB = 2


class OracleCall(ctypes.Structure):
    """This must match the struct in oracle_bridge.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out")),
        *((name, ctypes.c_int) for name in ("tokens", "q_heads", "kv_heads", "head_size", "threads")),
        *((name, ctypes.c_int64) for name in ("elements", "wrong", "device_bytes")),
    )


class Prefill:
    """One causal request of normal bf16 values, and PyTorch's bf16 answer to it."""

    def __init__(self, library: ctypes.CDLL, tokens: int, device: str) -> None:
        self.library, self.tokens, self.on_gpu = library, tokens, device == "cuda"
        self.inputs = [
            torch.randn(tokens, heads, HEAD_SIZE, device=device).bfloat16()
            for heads in (Q_HEADS, KV_HEADS, KV_HEADS)
        ]
        out = self.peer(torch.bfloat16 if self.on_gpu else torch.float32)()
        self.out = out[0].transpose(0, 1).bfloat16().contiguous()

    def peer(self, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """PyTorch's fused kernels want contiguous tensors with four axes and one KV head per query head."""
        q, k, v = (
            x.to(dtype).repeat_interleave(Q_HEADS // x.shape[1], 1).transpose(0, 1)[None].contiguous()
            for x in self.inputs
        )
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=True)

    def judge(self) -> OracleCall:
        addresses = (x.data_ptr() for x in (*self.inputs, self.out))
        threads = 0 if self.on_gpu else torch.get_num_threads()
        call = OracleCall(*addresses, self.tokens, Q_HEADS, KV_HEADS, HEAD_SIZE, threads)
        if self.library.attnfuzz_bench_judge(ctypes.byref(call)) != 0:
            raise RuntimeError("the oracle gave no verdict")
        if call.wrong != 0 or call.elements != self.out.numel():
            raise RuntimeError(f"of {self.out.numel()} elements it saw {call.elements}, {call.wrong} wrong")
        return call

    def seconds(self, work: Callable[[], object]) -> float:
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    def contest(self, work: str, least: float) -> Row:
        runs = (self.judge, self.peer(torch.float64))
        _warm_up, *rounds = ([self.seconds(run) for run in runs] for _ in range(ROUNDS + 1))
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        against = f"PyTorch: {theirs * 1e3:,.1f} ms"
        return Row.ratio(
            work, f"{self.tokens:,} tokens", f"{ours * 1e3:,.1f} ms", against, theirs / ours, least
        )

    def memory(self) -> Row:
        calls: list[OracleCall] = []
        seconds = self.seconds(lambda: calls.append(self.judge()))
        gib = calls[0].device_bytes / 2**30
        ours = f"{gib:.2f} GiB, {seconds:.2f} s"
        cells = ["GPU oracle's memory", f"{self.tokens:,} tokens", ours, "", "", f"at most {MOST_GIB} GiB"]
        return Row(cells, gib <= MOST_GIB)


def oracle_rows(path: Path) -> Iterator[Row]:
    library = ctypes.CDLL(str(path.resolve()))
    if torch.cuda.is_available():
        for tokens in (4096, 8192):
            yield Prefill(library, tokens, "cuda").contest("GPU oracle", 3)
        torch.cuda.empty_cache()
        for tokens in (LONGEST // 10, LONGEST):
            yield Prefill(library, tokens, "cuda").memory()
    else:
        yield Row.needs_gpu("GPU oracle, and its memory")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    for tokens in (2048, 4096):
        yield Prefill(library, tokens, "cpu").contest("CPU oracle", 1)
