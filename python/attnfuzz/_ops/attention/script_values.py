"""The formulas with which a script computes Q, K and V. docs/reference/case-format.md defines them, and a
test compares their results with the harness's tensors."""

from typing import Any

from attnfuzz._arrays import FORMATS

NOISE = '''@functools.lru_cache
def bits(*key):
    """SplitMix64 of a seed, a tensor, a sequence, a position, a head and a column."""
    x, step = bits(*key[:-1]) if key[1:] else 0, 0x9E3779B97F4A7C15
    x = (x + step + key[-1] * (step if len(key) == 6 else 1)) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def normal(*key):
    x = bits(*key)
    total = (x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48)
    return (total - 0x1FFFE) * float.fromhex("1.bb67aep-16")'''


def _times(text: str, gain: float) -> str:
    return text if gain == 1 else f"{gain!r} * {text}"


def _scores(values: dict[str, Any], last: int) -> tuple[str, str]:
    seed, gain = values.get("seed", 0), values.get("score_gain", 1)
    q, k = (f"normal({seed}, {tensor}, s, p, h, c)" for tensor in (0, 1))
    sparse = f"4 * normal({seed}, 0, s, p, h, 0) if c == {last} else 0"
    step = gain if values.get("scores") == "rising" else -gain
    ramp = (
        f"{64 * step} if c == 0 else {step} if c == 1 else {sparse}",
        f"p // 64 if c == 0 else p % 64 if c == 1 else {k}",
    )
    far = f"{16 * gain} if c == 0 else {sparse}"
    scoring = last // 8 + 1
    teeth = (last + 1 - scoring) // 2

    def comb(scores: str, tensor: int, tooth: str) -> str:
        mark = f"(1 + bits({seed}, {tensor}, s, p, h, 0) % 128 / 128) * (c == {tooth} % {teeth})"
        return f"{scores} if c < {scoring} else {mark if teeth else 0}"

    return {
        "comb": (comb(_times(q, gain), 0, f"{scoring} + (p + h)"), comb(k, 1, f"{scoring + teeth} + p")),
        "normal": (_times(q, gain), k),
        "peaked": (_times(q, 8 * gain), k),
        "flat": ("0", k),
        "rising": ramp,
        "falling": ramp,
        "far_below": (far, f"-256 if c == 0 else {k}"),
        "far_apart": (far, f"256 * (bits({seed}, 1, s, p, h, 0) % 3 - 1) if c == 0 else {k}"),
        "needle": (
            f"{16 * gain} if c == 0 else {q}",
            f"16 * (p == {values.get('needle', 0)}) if c == 0 else {k}",
        ),
    }[values.get("scores", "normal")]


def _v(values: dict[str, Any], size: int) -> str:
    seed, gain, probes = values.get("seed", 0), values.get("v_gain", 1), values.get("probes", [])

    def mark(column: str) -> str:
        return _times(f"(1 + bits({seed}, 2, s, p, h, {column}) % 128 / 128)", gain)

    return {
        "normal": _times(f"normal({seed}, 2, s, p, h, c)", gain),
        "stripes": f"{mark('0')} if c == p % {size} else 0",
        "probe": f"{mark('0')} if p == {probes}[c % {len(probes)}] + c // {len(probes)} else 0",
        "spelled": _times("(1 + [s, h, p, p // 256][c % 4] % 256)", gain),
        "one_sign": mark("c"),
    }[values.get("v", "normal")]


def rows(compute: dict[str, Any], values: dict[str, Any], dtypes: dict[str, str]) -> dict[str, str]:
    """Returns, for each tensor, a list of columns in terms of a sequence s, a position p and a head h."""
    qk_size = compute["heads"]["qk_size"]
    v_size = compute["heads"].get("v_size", qk_size)
    latent = v_size if compute.get("v_in_k") else 0
    q, k = _scores(values, qk_size - latent - 1)
    v = _v(values, v_size)
    if values.get("k_gain", 1) != 1:
        k = _times(f"({k})", values["k_gain"])
    parts = {"q": [(q, qk_size)], "k": [(k, qk_size)], "v": [(v, v_size)]}
    if latent:
        parts["k"] = [(v, latent), (k, qk_size - latent)]
        is_random = values.get("scores", "normal") in ("normal", "peaked")
        if values.get("v", "normal") != "normal" or not is_random:
            parts["q"] = [("0", latent), (q, qk_size - latent)]

    def columns(name: str, formula: str, size: int) -> str:
        if (stored := FORMATS[dtypes[name]]).bits == 8:  # FP8 values saturate.
            formula = f"max(-{stored.largest:g}, min({stored.largest:g}, {formula}))"
        return f"[{formula} for c in range({size})]"

    return {name: " + ".join(columns(name, *part) for part in parts[name]) for name in parts}
