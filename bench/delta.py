"""Times the bundled kernels of the delta rule against flash-linear-attention's."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from calls import check_agreement, median_seconds
from rows import Row

AGREEMENT = 2e-2
V_HEADS = 32
SIZE = 128
# The states of a round's calls are more than the L2 cache holds, even for one sequence.
LEAST_STATE_BYTES = 128 << 20


class Contest(NamedTuple):
    batch: int
    length: int
    is_kda: bool
    v_first: bool = False


DECODES = [
    Contest(batch, 1, kda, v_first)
    for kda in (False, True)
    for v_first in (False, True)
    for batch in (1, 16, 256)
]
PREFILLS = [
    Contest(batch, length, kda)
    for kda in (False, True)
    for batch, length in ((16, 1024), (4, 4096), (1, 16384))
]


class BenchDelta(ctypes.Structure):
    """This must match the struct in kernel_bridge.cpp."""

    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("q", "k", "v", "g", "beta", "out", "initial_state", "final_state", "stream")
        ),
        *(
            (name, ctypes.c_int)
            for name in ("batch", "length", "qk_heads", "v_heads", "size", "channel_gate", "v_first")
        ),
    )


def _inputs(contest: Contest) -> dict[str, torch.Tensor]:
    """The gated delta rule has Qwen3-Next's heads, and KDA has Kimi Linear's."""

    def normal(*sizes: int) -> torch.Tensor:
        return torch.randn(contest.batch, contest.length, *sizes, device="cuda")

    qk_heads = V_HEADS if contest.is_kda else V_HEADS // 2
    return {
        "q": normal(qk_heads, SIZE).bfloat16(),
        "k": normal(qk_heads, SIZE).bfloat16(),
        "v": normal(V_HEADS, SIZE).bfloat16(),
        "g": -0.1 * normal(V_HEADS, *[SIZE] * contest.is_kda).abs(),
        "beta": normal(V_HEADS).sigmoid().bfloat16(),
    }


def _ours(
    library: ctypes.CDLL, contest: Contest, inputs: dict[str, torch.Tensor]
) -> Callable[[torch.Tensor], Any]:
    def run(state: torch.Tensor) -> Any:
        results = {"out": torch.empty_like(inputs["v"]), "final_state": torch.empty_like(state)}
        call = BenchDelta(
            **{name: one.data_ptr() for name, one in (inputs | results).items()},
            initial_state=state.data_ptr(),
            stream=torch.cuda.current_stream().cuda_stream,
            batch=contest.batch,
            length=contest.length,
            qk_heads=inputs["q"].shape[2],
            v_heads=V_HEADS,
            size=SIZE,
            channel_gate=contest.is_kda,
            v_first=contest.v_first,
        )
        if library.attnfuzz_bench_delta(ctypes.byref(call)) != 0:
            raise RuntimeError(f"the kernel did not run on {contest}")
        return tuple(results.values())

    return run


def _theirs(contest: Contest, inputs: dict[str, torch.Tensor]) -> Callable[[torch.Tensor], Any]:
    name = "kda" if contest.is_kda else "gated_delta_rule"
    module = importlib.import_module(f"fla.ops.{name}")
    function = getattr(module, f"fused_recurrent_{name}" if contest.length == 1 else f"chunk_{name}")
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": contest.v_first}
    return lambda state: function(**inputs, initial_state=state, **options)


def _seconds(contest: Contest, libraries: list[ctypes.CDLL]) -> list[float]:
    """Returns flash-linear-attention's time, and then that of each library."""
    inputs = _inputs(contest)
    layers = (
        max(LEAST_STATE_BYTES // (4 * contest.batch * V_HEADS * SIZE * SIZE), 1) if contest.length == 1 else 1
    )
    states = torch.randn(layers, contest.batch, V_HEADS, SIZE, SIZE, device="cuda")
    runs = [_theirs(contest, inputs), *(_ours(library, contest, inputs) for library in libraries)]
    expected = runs[0](states[0])
    for run in runs[1:]:
        for got, right in zip(run(states[0]), expected, strict=True):
            check_agreement(str(contest), got, right, AGREEMENT)

    def over_layers(run: Callable[[torch.Tensor], Any]) -> Callable[[], object]:
        return lambda: [run(state) for state in states]

    return [seconds / layers for seconds in median_seconds([*map(over_layers, runs)])]


def delta_rows(paths: list[Path]) -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row.needs_gpu("The delta rule")
        return
    if importlib.util.find_spec("fla") is None:
        raise RuntimeError("the delta rule's peer is missing; install fla-core")
    libraries = [ctypes.CDLL(str(path.resolve())) for path in paths]
    for contest in DECODES + PREFILLS:
        theirs, *times = _seconds(contest, libraries)
        is_decode = contest.length == 1
        work = f"{'KDA' if contest.is_kda else 'Gated delta rule'}, {'decode' if is_decode else 'chunked'}"
        size = f"{contest.batch} x {contest.length:,}" + ", [V, K]" * contest.v_first
        for seconds in times:
            yield Row.timed(work, size, seconds, "fla", theirs, 1.0 if is_decode else None)
