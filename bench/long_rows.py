"""Measures the statistical test on public kernels: its false alarms, and the smallest faults that it finds.

python bench/long_rows.py alarms        right outputs of PyTorch's and JAX's back ends
python bench/long_rows.py model NAME    the same on the activations of a Hugging Face model
python bench/long_rows.py power         planted faults, beside FlashAttention's rule
"""

import argparse
import functools
import importlib.util
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
if DEVICE == "cuda":
    TYPES["e4m3"] = torch.float8_e4m3fn
VALUES = ("normal", "peaked", "flat", "offset", "linked")
Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Kernel = Callable[..., torch.Tensor]


def inputs(values: str, dtype: torch.dtype, rows: int, keys: int) -> Tensors:
    """Two heads of 128. With "linked" values, Q, K and V all come from one hidden state of rank 16."""
    q, k, v = (torch.randn(1, 2, n, 128, device=DEVICE) for n in (rows, keys, keys))
    if values == "linked":
        state = torch.randn(keys + rows, 16, device=DEVICE) + 0.5
        q, k, v = (
            x @ torch.randn(1, 2, 16, 128, device=DEVICE) / 4 for x in (state[keys:], *[state[:keys]] * 2)
        )
    gain = {"peaked": 4, "flat": 0.01}.get(values, 1)
    return (q * gain).to(dtype), k.to(dtype), (v + (values == "offset")).to(dtype)


def in_torch(back_end: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Any:
    with sdpa_kernel(back_end):
        return sdpa(q, k, v, is_causal=causal)


def in_jax(implementation: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Any:
    import jax

    arrays = [jax.dlpack.from_dlpack(x.transpose(1, 2).contiguous()) for x in (q, k, v)]
    with jax.default_matmul_precision("highest"):
        out = jax.nn.dot_product_attention(*arrays, is_causal=causal, implementation=implementation)
    return torch.from_dlpack(out.block_until_ready()).transpose(1, 2)


def in_fp8(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """Makes both products on the FP8 matrix units, through cuBLAS, and lets them keep their own sums."""
    one = torch.ones((), device=DEVICE)
    product = functools.partial(
        torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.float32, use_fast_accum=True
    )
    heads = []
    for rows, keys, values in zip(q[0], k[0], v[0], strict=True):
        scores = product(rows, keys.T) * q.shape[-1] ** -0.5
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        heads.append(product(weights.to(q.dtype), values.T.contiguous().T) / weights.sum(-1, keepdim=True))
    return torch.stack(heads)[None].bfloat16()


def kernels(dtype: torch.dtype) -> dict[str, Kernel]:
    if dtype.itemsize == 1:
        return {"cublas-fp8": in_fp8}
    back_ends = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}
    if DEVICE == "cuda":
        back_ends |= {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    found: dict[str, Kernel] = {
        f"torch-{name}": functools.partial(in_torch, one) for name, one in back_ends.items()
    }
    if importlib.util.find_spec("jax"):
        for name in ("xla", "cudnn") if DEVICE == "cuda" else ("xla",):
            found[f"jax-{name}"] = functools.partial(in_jax, name)
    return found


def verdict(out: torch.Tensor, tensors: Tensors, causal: bool = False) -> tuple[str, str]:
    try:
        attnfuzz.assert_attention(
            out, *tensors, layout="bhsd", is_causal=causal, arithmetic=["fp8_weights", "fp8_sums"]
        )
    except attnfuzz.NoVerdict as error:
        return "no verdict", str(error)
    except AssertionError as error:
        return "fail", str(error)
    return "pass", ""


def twice_the_eager_error(tensors: Tensors, dtype: torch.dtype) -> Callable[[torch.Tensor], bool]:
    """Returns FlashAttention's rule for a call without a mask. It is true of an output that fails."""
    exact = sdpa(*(x.double() for x in tensors))
    q, k, v = (x.to(dtype) for x in tensors)
    # For FP8, FlashAttention-3's tests round the eager weights to FP8 as well.
    eager = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1).to(tensors[0].dtype).to(dtype) @ v
    return lambda out: bool((out - exact).abs().max() > 2 * (eager - exact).abs().max())


def count_alarms(calls: Iterable[tuple[str, Tensors, bool]]) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for label, tensors, causal in calls:
        for name, kernel in kernels(tensors[0].dtype).items():
            try:
                out = kernel(*tensors, causal)
            except (RuntimeError, NotImplementedError, ValueError):
                counts[name, "refused"] += 1
                continue
            status, text = verdict(out, tensors, causal)
            counts[name, status] += 1
            if (
                not causal
                and tensors[0].dtype.itemsize == 2
                and twice_the_eager_error(tensors, out.dtype)(out)
            ):
                counts[name, "fails the 2x rule"] += 1
                print(f"{name}, {label}: fails the 2x rule", flush=True)
            if text:
                print(f"{name}, {label}: {status}\n{text}", flush=True)
    statuses = ("pass", "fail", "no verdict", "refused", "fails the 2x rule")
    print(f"| Kernel | {' | '.join(statuses)} |")
    for name in dict.fromkeys(name for name, _ in counts):
        print(f"| {name} | {' | '.join(str(counts[name, status]) for status in statuses)} |")


def drawn_calls(lengths: list[int], types: list[str]) -> Iterator[tuple[str, Tensors, bool]]:
    for keys in lengths:
        for name in types:
            for values in VALUES:
                for rows in (1, 16):
                    yield (
                        f"{name}, {values}, {rows} by {keys}",
                        inputs(values, TYPES[name], rows, keys),
                        False,
                    )


def activations(model_name: str, text: str) -> list[Tensors]:
    """Returns Q, K and V of every layer, as the model hands them to PyTorch."""
    from transformers import AutoModel, AutoTokenizer

    seen: list[Tensors] = []

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is sdpa:
                group = args[0].shape[1] // args[1].shape[1]
                seen.append((args[0], *(x.repeat_interleave(group, 1) for x in args[1:3])))
            return function(*args, **(kwargs or {}))

    model = AutoModel.from_pretrained(model_name, attn_implementation="sdpa", dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(model_name)(
        text, return_tensors="pt", truncation=True, max_length=min(model.config.max_position_embeddings, 4096)
    )
    with torch.no_grad(), Recorder():
        model(**tokens)
    return seen


def model_calls(layers: list[Tensors]) -> Iterator[tuple[str, Tensors, bool]]:
    """A causal prefill of one head of each layer, and a decode of all its heads."""
    for layer, whole in enumerate(layers):
        for name, dtype in TYPES.items():
            q, k, v = (x.to(DEVICE, dtype) for x in whole)
            head = slice(layer % q.shape[1], layer % q.shape[1] + 1)
            yield f"{name}, layer {layer}, prefill", (q[:, head], k[:, head], v[:, head]), True
            yield f"{name}, layer {layer}, decode", (q[:, :, -1:].contiguous(), k, v), False


def smallest_found(sizes: list[float], is_found: Callable[[float], bool]) -> str:
    """Bisects the rising `sizes`, assuming that a larger fault is found whenever a smaller one is."""
    low, high = 0, len(sizes)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_found(sizes[middle]) else (middle + 1, high)
    return f"{sizes[low]:g}" if low < len(sizes) else "none"


def power_row(values: str, name: str, keys: int) -> str:
    q, k, v = tensors = inputs(values, TYPES[name], 16, keys)
    is_fp8 = q.dtype.itemsize == 1
    kernel: Kernel = functools.partial(in_fp8, causal=False) if is_fp8 else sdpa
    right = kernel(q, k, v)
    rules: list[Callable[[torch.Tensor], bool]] = [
        lambda out: verdict(out, tensors)[0] == "fail",
        twice_the_eager_error(tensors, right.dtype),
    ]
    percents = [round(0.05 * 2 ** (n / 2), 2) for n in range(22)]
    counts = [2.0**n for n in range(4 * is_fp8, 16) if 2**n < keys]
    faults: list[tuple[list[float], Callable[[float], torch.Tensor]]] = [
        (percents, lambda size: right.float() * (1 - size / 100)),
        (percents, lambda size: right.float() * (1 + size / 100)),
        (counts, lambda lost: kernel(q, k[:, :, int(lost) :], v[:, :, int(lost) :])),
    ]
    cells = [
        smallest_found(sizes, lambda size, rule=rule, plant=plant: rule(plant(size).to(right.dtype)))  # type: ignore[misc]
        for sizes, plant in faults
        for rule in rules
    ]
    return f"| {name} | {values} | {keys:,} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("alarms", "model", "power"))
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keys", type=int, nargs="+")
    parser.add_argument("--values", nargs="+", default=["normal", "peaked", "offset"], choices=VALUES)
    parser.add_argument("--types", nargs="+", default=list(TYPES), choices=TYPES)
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "docs" / "internals" / "bound.md"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.what == "alarms":
        lengths = options.keys or [1, 2, 17, 64, 256, 1024, 4096, 32_768, 131_072]
        count_alarms(drawn_calls(lengths, options.types))
    elif options.what == "model":
        count_alarms(model_calls(activations(options.name, options.text.read_text())))
    else:
        faults = ("% too small", "% too large", "Keys lost")
        print(f"| Type | Values | Keys | {' | '.join(f'{fault}: ours | the 2x rule' for fault in faults)} |")
        for name in options.types:
            for values in options.values:
                for keys in options.keys or [1024, 8192, 32_768, 131_072]:
                    print(power_row(values, name, keys), flush=True)


if __name__ == "__main__":
    main()
