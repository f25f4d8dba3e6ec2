"""A named cache as the tensors that an engine allocates for it."""

from __future__ import annotations

from typing import Any

from attnfuzz import _core

# The axes of each tensor, outermost first, by the letters of the layouts' names. x is a group of columns.
_OLDER_VLLM = ("PHDSx", "PHDS")
_HALVES_IN_LAST_AXIS = ("PSH2D", "PHS2D")


def raw_cache(fields: dict[str, Any]) -> list[_core.Tensor]:
    """One tensor if K and V lie in the same, and none if the call's cache has no name."""
    name, k, v = fields["cache_layout"], fields["k"], fields["v"]
    if name is None:
        return []

    def ordered(axes: dict[str, tuple[int, int]], order: str) -> tuple[list[int], list[int]]:
        return [axes[letter][0] for letter in order], [axes[letter][1] for letter in order]

    of_k, of_v = (dict(zip("PSHDx", zip(x.shape, x.strides, strict=True), strict=False)) for x in (k, v))
    v_in_k = v.address == k.address
    if "2" not in name:
        k_order, v_order = _OLDER_VLLM if name == "vllm_v0" else (name, name)
        return [k.with_axes(*ordered(of_k, k_order)), v.with_axes(*ordered(of_v, v_order))][: 2 - v_in_k]
    # Both halves are as wide as the wider of K and V.
    halves, columns = 2 - v_in_k, max(k.shape[-1], v.shape[-1])
    if name in _HALVES_IN_LAST_AXIS:
        return [k.with_axes(*ordered({**of_k, "D": (halves * columns, 1)}, name.replace("2", "")))]
    apart = (v.address - k.address) // k.itemsize or 1
    return [k.with_axes(*ordered({**of_k, "D": (columns, 1), "2": (halves, apart)}, name))]
