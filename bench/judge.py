"""Times `attnfuzz judge` against PyTorch's fp64 attention on the same recording and cores.

It fails if judging takes more than three times as long, or does not pass the recording.
See docs/reference/judge.md.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention

MOST_RATIO = 3


def timed(work: Callable[[], object], whose: int) -> tuple[float, float]:
    """Returns the wall time and the processor time, in seconds."""

    def now() -> tuple[float, float]:
        usage = resource.getrusage(whose)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = now()
    work()
    after = now()
    return after[0] - before[0], after[1] - before[1]


def compare(arguments: argparse.Namespace, causal: bool, file: Path) -> bool:
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(arguments.tokens, arguments.heads, arguments.head_dim).bfloat16() for _ in range(3)
    )
    # PyTorch's fused kernel is fastest on contiguous tensors with four axes.
    wide = [x.double().transpose(0, 1)[None].contiguous() for x in (q, k, v)]

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(wide[0], wide[1], wide[2], is_causal=causal)

    out = attend()[0].transpose(0, 1).bfloat16().contiguous()
    save_file({"q": q, "k": k, "v": v, "out": out}, file, {"causal": str(causal)})

    def judge() -> None:
        subprocess.run([arguments.program, "judge", file], check=True, stdout=subprocess.DEVNULL)

    theirs, ours = [], []
    for _ in range(arguments.repeats):
        theirs.append(timed(attend, resource.RUSAGE_SELF))
        ours.append(timed(judge, resource.RUSAGE_CHILDREN))
    ratios = []
    for index, clock in enumerate(["wall", "cpu"]):
        torch_time, judge_time = (min(run[index] for run in runs) for runs in (theirs, ours))
        ratios.append(judge_time / torch_time)
        mask = "causal" if causal else "none"
        print(f"{mask:<7}{clock:<6}{torch_time:8.2f} s{judge_time:8.2f} s{ratios[-1]:7.2f}", flush=True)
    return max(ratios) <= MOST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/default/bin/attnfuzz")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="the least time counts")
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} cores")
    print(f"{'mask':<7}{'clock':<6}{'PyTorch':>10}{'judge':>10}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(arguments, causal, Path(folder) / "call.safetensors") for causal in (True, False)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
