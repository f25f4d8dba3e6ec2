"""Builds a `Call` from the harness's tensors, with a named cache in the shape that an engine allocates."""

import functools
from typing import Any

from attnfuzz import _core
from attnfuzz._arrays import VIEW_AS, from_host, with_arrays
from attnfuzz._ops.attention.call import Call

# The axes of each tensor, outermost first, by the letters of the layouts' names. x is a group of columns.
_OLDER_VLLM = ("PHDSx", "PHDS")
_HALVES_IN_LAST_AXIS = ("PSH2D", "PHS2D")


def raw_cache(fields: dict[str, Any]) -> list[_core.Tensor]:
    """Returns one tensor if it holds both K and V, or else two. A cache without a name gives none."""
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
    # One tensor holds K and V, and each half of it is as wide as the wider of the two.
    halves, columns = 2 - v_in_k, max(k.shape[-1], v.shape[-1])
    if name in _HALVES_IN_LAST_AXIS:
        return [k.with_axes(*ordered({**of_k, "D": (halves * columns, 1)}, name.replace("2", "")))]
    apart = (v.address - k.address) // k.itemsize or 1
    return [k.with_axes(*ordered({**of_k, "D": (columns, 1), "2": (halves, apart)}, name))]


def make_call(fields: dict[str, Any], arrays: str) -> Call:
    members = with_arrays(fields, arrays)
    cache = tuple(map(VIEW_AS[arrays], raw_cache(fields)))
    k, v = fields["k"], fields["v"]
    if arrays == "torch" and 0 not in k.shape and (cache or v.address == k.address):
        # Triton's interpreter needs tensors that overlap in memory to be views of one storage.
        whole = cache or (members["k"],)
        for name, tensor, base in (("k", k, whole[0]), ("v", v, whole[-1])):
            offset = (tensor.address - base.data_ptr()) // tensor.itemsize
            members[name] = base.as_strided(tensor.shape, tensor.strides, offset)
    if v.address == k.address and 0 not in k.shape:
        members["v_scale"] = members["k_scale"]
    return Call(**members, cache=cache, indices=functools.partial(from_host, arrays=arrays, on_gpu=k.on_gpu))
