"""Turns FlexAttention's mask_mod, block_mask and score_mod into a scale, a soft cap and a dense mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnfuzz._ops.attention.scores import NotModelled, Scores, operation_name

_MOST_ENTRIES = 1 << 30
_ROUNDING = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "rdiv",
    "rtruediv",
    "pow",
    "rpow",
    "exp",
    "exp2",
    "log",
    "sqrt",
    "tanh",
}


class _Score:
    """Stands for the score in a score_mod, and records what is done to it."""

    dtype = torch.float32

    def __init__(self, form: Scores, device: torch.device) -> None:
        self.form, self.device = form, device

    def apply(self, name: str, *arguments: Any) -> "_Score":
        forms = [one.form if isinstance(one, _Score) else one for one in arguments]
        return _Score(self.form.after(name, forms), self.device)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = operation_name(function)
        own = next(one for one in (*args, *(kwargs or {}).values()) if isinstance(one, _Score))
        if name in ("full_like", "zeros_like", "ones_like"):
            return function(torch.zeros((), device=own.device), *args[1:], **kwargs or {})
        if kwargs:
            raise NotModelled(f"passes {', '.join(kwargs)} to {name} by name")
        return own.apply(name, *args)

    def __getattr__(self, name: str) -> Callable[..., "_Score"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **_: self.apply(name, self, *arguments)


def _operator(name: str, is_reflected: bool) -> Callable[..., _Score]:
    return lambda self, *other: self.apply(name, *((*other, self) if is_reflected else (self, *other)))


for _name in "add sub mul truediv floordiv mod pow neg abs lt le gt ge bool".split():  # noqa: SIM905
    setattr(_Score, f"__{_name}__", _operator(operation_name(_name), False))
    setattr(_Score, f"__r{_name}__", _operator(operation_name(_name), True))


class _WideArithmetic(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        is_narrow = isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        if is_narrow and operation_name(function) in _ROUNDING:
            raise NotModelled(
                "computes its bias in 16 bits, which eager mode rounds and a compiled kernel does not. "
                "Convert the tensors that it reads to float32"
            )
        return result


class _Elementwise(TorchFunctionMode):  # type: ignore[misc]
    """A mod is written for scalar indices, so `table[b][i]` means `table[b, i]`, as arrays need it."""

    def __init__(self) -> None:
        super().__init__()
        self._partly_indexed: dict[int, tuple[Any, torch.Tensor, tuple[Any, ...]]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if operation_name(function) != "getitem":
            return function(*args, **kwargs or {})
        _, table, earlier = self._partly_indexed.get(id(args[0]), (None, args[0], ()))
        index = (*earlier, *(args[1] if isinstance(args[1], tuple) else [args[1]]))
        if not all(isinstance(one, int | torch.Tensor) for one in index) or len(index) >= table.ndim:
            return table[index]
        stand_in = table.new_empty(0)
        self._partly_indexed[id(stand_in)] = stand_in, table, index
        return stand_in


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    """Returns which blocks a BlockMask lists, as [B, H, rows of blocks, columns of blocks]."""
    is_used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    size = max(columns, indices.shape[-1])
    dense = torch.zeros((*counts.shape, size + 1), dtype=torch.bool, device=counts.device)
    return dense.scatter(-1, torch.where(is_used, indices, size).long(), True)[..., :size]


def _seen_under(block_mask: Any, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    """A kernel skips the blocks that are not listed, and applies mask_mod only to the partial ones."""
    *_, rows, keys = indices
    lengths = (rows.numel(), keys.numel())
    if tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for the lengths {tuple(block_mask.seq_lengths)}, not {lengths}"
        )
    row_size, key_size = block_mask.BLOCK_SIZE

    def entries(counts: torch.Tensor, listed: torch.Tensor) -> torch.Tensor:
        blocks = _listed(counts, listed, math.ceil(keys.numel() / key_size)).to(rows.device)
        return blocks[:, :, rows.flatten() // row_size][..., keys.flatten() // key_size]

    seen = entries(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(*indices)
    if block_mask.full_kv_num_blocks is not None:
        seen = seen | entries(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return seen


def scores_under(
    sizes: Sequence[int], device: torch.device, score_mod: Any, mask_mod: Any, block_mask: Any = None
) -> Scores:
    """`sizes` has the batch, the heads, the rows and the keys. Raises ValueError if there is no bound."""
    if sizes[2] * sizes[3] > _MOST_ENTRIES:
        raise ValueError(f"the mask would have more than {_MOST_ENTRIES:,} entries for each head")
    indices = torch.meshgrid(
        *(torch.arange(n, dtype=torch.int32, device=device) for n in sizes), indexing="ij"
    )
    # Each index varies only along its own axis, so a result is as small as its dependence allows.
    indices = [
        x[tuple(slice(None if axis == own else 1) for axis in range(4))] for own, x in enumerate(indices)
    ]
    scores = Scores()
    with torch.no_grad(), _Elementwise():
        try:
            if score_mod is not None:
                with _WideArithmetic():
                    result = score_mod(_Score(scores, device), *indices)
                if not isinstance(result, _Score):
                    raise NotModelled("returns something that does not depend on the score")
                scores = result.form
        except NotModelled as reason:
            raise ValueError(f"score_mod cannot be given a bound, because it {reason}") from None
        if block_mask is not None:
            scores = scores.hiding(~_seen_under(block_mask, indices))
        elif mask_mod is not None:
            scores = scores.hiding(~torch.as_tensor(mask_mod(*indices), device=device))
    return scores


def without_flex(q: Any, k: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with FlexAttention's own replaced. Raises ValueError if that is not possible."""
    options = dict(options)
    score_mod, mask_mod, block_mask = (
        options.pop(name, None) for name in ("score_mod", "mask_mod", "block_mask")
    )
    if mask_mod is not None and block_mask is not None:
        raise ValueError("give mask_mod or block_mask, not both")
    if others := [name for name in ("attn_mask", "mask", "bias", "softcap") if options.get(name) is not None]:
        raise ValueError(f"{others[0]} cannot be combined with score_mod, mask_mod or block_mask")
    layout = options.setdefault("layout", "bhsd")
    if layout not in ("bhsd", "bshd") or len(getattr(q, "shape", ())) != 4:
        raise ValueError("score_mod, mask_mod and block_mask need Q, K and V with four axes")
    sizes = [q.shape[0], q.shape[layout.index("h")], q.shape[layout.index("s")], k.shape[layout.index("s")]]
    device = q.device if isinstance(q, torch.Tensor) else torch.device("cpu")
    scores = scores_under(sizes, device, score_mod, mask_mod, block_mask)
    scale = options.pop("scale", None)
    return options | scores.keywords(q.shape[-1] ** -0.5 if scale is None else scale)
