"""The functions with which a script checks a row that its subject rotated or quantised. They are copied into
the script, and allow the errors that oracle/attention/written_rows.cpp does."""

import math
import struct


def check_rotated(
    got: list[float], given: list[float], cos: list[float], sin: list[float], interleaved: bool, dtype: str
) -> None:
    """A rotated column may be off by the error of fp32 arithmetic, and by one rounding to its type."""
    roundoff = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24}[dtype]
    underflow = 2**-25 if dtype == "float16" else 2**-126
    wanted, bounds = list(given), [0.0] * len(given)
    for pair, (c, s) in enumerate(zip(cos, sin, strict=True)):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(cos))
        wanted[i], wanted[j] = given[i] * c - given[j] * s, given[i] * s + given[j] * c
        in_fp32 = 5 * 2**-24 * math.hypot(wanted[i], wanted[j])
        for n in (i, j):
            bounds[n] = in_fp32 + max((abs(wanted[n]) + in_fp32) * roundoff, underflow)
    for n, value in enumerate(got):
        assert abs(value - wanted[n]) <= bounds[n], f"column {n} of the key is {value}, not {wanted[n]}"


def value_of(kind: str, bits: int) -> float:
    """Decodes a code or a scale."""
    if kind == "e4m3":
        exponent, fraction = bits >> 3 & 15, bits & 7
        size = math.ldexp(8 * (exponent > 0) + fraction, max(exponent, 1) - 10)
        return math.nan if bits & 127 == 127 else -size if bits & 128 else size
    if kind == "e2m1":
        return [0, 0.5, 1, 1.5, 2, 3, 4, 6][bits & 7] * (-1 if bits & 8 else 1)
    if kind == "e8m0":
        return math.nan if bits == 255 else 2.0 ** (bits - 127)
    if kind in ("fp16", "fp32"):
        return float(struct.unpack_from("<e" if kind == "fp16" else "<f", bits.to_bytes(4, "little"))[0])
    return (bits ^ 128) - 128 if kind == "int8" else bits - 8


def check_quantised(
    data: list[int], scale: float, given: list[float], code: str, scale_type: str, name: str
) -> None:
    """`data` has the bytes of one block's codes. The scale must not be larger than the block needs, and each
    code must be the nearest one, unless the rounding of the scale has clipped it."""
    low, high = [one & 15 for one in data], [one >> 4 for one in data]
    in_turn = [one for pair in zip(low, high, strict=True) for one in pair]
    codes = [value_of(code, bits) for bits in {"e2m1": in_turn, "uint4": low + high}.get(code, data)]
    top = {"int8": 127, "e4m3": 448, "e2m1": 6, "uint4": 8}[code]
    reach = top - (code == "uint4")
    # A scale's relative errors, the floor to which a writer may raise it, and its absolute error.
    above, below, floor, underflow = {
        "e8m0": (1, 0.25, 2e-4, 0),
        "e4m3": (2**-3, 2**-3, 2**-9, 2**-10),
        "fp16": (2**-10, 2**-10, 2**-24, 2**-25),
        "fp32": (0, 0, 1.01e-6, 0),
    }[scale_type]
    largest, size = max(map(abs, given)), abs(scale)
    most = max(largest / reach * (1 + above + 2**-18) + underflow, floor) if largest else math.inf
    assert math.isfinite(scale) and size <= most, f"{name} has the scale {scale}, but needs at most {most}"
    for n, (stored, wanted) in enumerate(zip(codes, given, strict=True)):
        binade = math.frexp(min(max(abs(wanted) / (size or 1), 2**-6), top))[1] - 1
        step = {"e4m3": 2.0 ** (binade - 3), "e2m1": 2.0 ** (max(binade, 0) - 1)}.get(code, 1)
        clipping = abs(wanted) * (1 - (1 - below) * reach / top) * (abs(stored) >= reach)
        arithmetic = abs(wanted) * (2**-18 + 2**-10 * (scale_type == "fp16")) + top * underflow
        error = abs(stored * scale - wanted)
        assert error <= max(step / 2 * size, clipping) + arithmetic, (
            f"element {n} of {name} is {stored} * {scale}, not {wanted}"
        )
