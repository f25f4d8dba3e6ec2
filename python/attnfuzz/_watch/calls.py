"""`watch`, and the verdicts that it collects."""

import contextlib
import functools
import json
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from attnfuzz._arrays import is_torch, type_name
from attnfuzz._check import Failed, NoVerdict, Report, check
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.reference import assert_attention
from attnfuzz._ops.attention.subject import subject

if TYPE_CHECKING:
    from attnfuzz._watch.gradients import Gradients, OnBackward
    from attnfuzz._watch.seen import Seen

_MOST_KEPT_WRONG = 4


@dataclass(repr=False, eq=False)
class WatchedCall:
    kind: str
    """Such as "SDPA", "eager", or the name of a Hugging Face attention implementation."""
    layer: str
    """The name of the innermost module that was running."""
    step: int
    """The number of earlier forward passes of the model. In `generate`, step 0 is the prompt."""
    status: Literal["right", "wrong", "not judged"] = "not judged"
    """It is "wrong" if either pass is. Otherwise it is the verdict on the forward pass."""
    text: str = ""
    """The finding, or the reason why the call was not judged."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    gradients: Literal["right", "wrong", "not judged"] | None = None
    """The verdict on the backward pass, or None if that did not run inside the block."""
    gradients_text: str = ""
    """The reason why the gradients were not judged."""
    _seen: "Seen | None" = None

    @property
    def wrong_pass(self) -> Literal["forward", "backward"] | None:
        return None if self.status != "wrong" else "backward" if self.gradients == "wrong" else "forward"

    def __repr__(self) -> str:
        place = f"in layer {self.layer}" if self.layer else "outside any module"
        return f"the call {place} at step {self.step} ({self.kind})"

    def _kept(self) -> "Seen":
        if self._seen is None:
            raise ValueError(f"the tensors of {self} were not kept; use watch(keep=True)")
        return self._seen

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the call in PyTorch's format, for `attnfuzz judge`. It never replaces a file."""
        import torch

        seen = self._kept()
        arguments = {name: one for name, one in (seen.tensors | seen.options).items() if one is not None}
        with open(path, "xb") as file:
            torch.save(arguments, file)


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    """A model overwrites its cache in later steps."""
    return {name: one.detach().to("cpu", copy=True) if is_torch(one) else one for name, one in values.items()}


class Calls(list[WatchedCall]):
    """The attention calls that a model made, in order."""

    def __init__(self, rows: int | None, keep: bool) -> None:
        super().__init__()
        self._rows, self._keep = rows, keep
        self._wrong: list[WatchedCall] = []

    @property
    def first_wrong(self) -> WatchedCall | None:
        """The first in time. The backward pass reaches the last layer first."""
        return next(iter(self._wrong), None)

    def _fail(self, call: WatchedCall, failure: Failed) -> None:
        if call.status != "wrong":
            self._wrong.append(call)
        call.status, call.text = "wrong", str(failure)

    def _keeps(self, call: WatchedCall) -> bool:
        is_first = next((one for one in self if one._seen), call) is call
        return self._keep or is_first or call in self._wrong[:_MOST_KEPT_WRONG]

    def add(
        self, kind: str, layer: str, step: int, describe: Callable[[], "Seen | None"], may_get_gradients: bool
    ) -> "tuple[Seen, OnBackward] | None":
        from attnfuzz._watch.seen import NotJudged

        call, seen = WatchedCall(kind, layer, step), None
        try:
            if (seen := describe()) is None:
                return None
            call.kind, call.shapes = seen.kind, {name: tuple(x.shape) for name, x in seen.tensors.items()}
            assert_attention(**seen.tensors, **seen.options, rows=self._rows)
            call.status = "right"
        except Failed as failure:
            self._fail(call, failure)
        except (NotJudged, NoVerdict, TypeError) as reason:
            call.text = str(reason).partition("\n")[0]
        self.append(call)
        # Wrong gradients would say nothing new about a call whose output is wrong.
        wants_gradients = may_get_gradients and call.status != "wrong"
        if seen is None or not (wants_gradients or self._keeps(call)):
            return None
        copy = replace(seen, tensors=_copied(seen.tensors), options=_copied(seen.options), inputs={})
        call._seen = copy if self._keeps(call) else None
        return (seen, functools.partial(self._add_gradients, call, copy)) if wants_gradients else None

    def _add_gradients(self, call: WatchedCall, seen: "Seen", arranged: Callable[[], "Gradients"]) -> None:
        from attnfuzz._watch.seen import NotJudged

        # With retain_graph, a call can have several backward passes. A wrong one stays the verdict.
        if call.gradients == "wrong":
            return
        gradients: Gradients = {}
        try:
            gradients = arranged()
            # With the output, a finding can say that the forward pass is right.
            out = seen.tensors["out"] if call.status == "right" else None
            assert_attention(**seen.tensors | gradients | {"out": out}, **seen.options, rows=self._rows)
            call.gradients, call.gradients_text = "right", ""
        except Failed as failure:
            self._fail(call, failure)
            call.gradients = "wrong"
        except (NotJudged, NoVerdict, TypeError) as reason:
            call.gradients, call.gradients_text = "not judged", str(reason).partition("\n")[0]
        if self._keeps(call):
            call._seen = replace(seen, tensors=seen.tensors | _copied(gradients))

    def _backward_lines(self) -> list[str]:
        ran = [one for one in self if one.gradients]
        counts: Counter[str | None] = Counter(one.gradients for one in ran)
        summary = ", ".join(f"{counts[one]} {one}" for one in ("right", "wrong", "not judged"))
        reasons = {one.gradients_text: one for one in reversed(ran) if one.gradients == "not judged"}
        return [f"The backward pass ran for {len(ran)} of them: {summary}"] * bool(ran) + [
            f"Gradients not judged, as of {one}: {reason}" for reason, one in list(reasons.items())[-3:]
        ]

    def __repr__(self) -> str:
        counts: Counter[str] = Counter(one.status for one in self)
        lines = [
            f"{len(self)} attention calls: "
            + ", ".join(f"{counts[one]} {one}" for one in ("right", "wrong", "not judged"))
        ]
        reasons = {one.text: one for one in reversed(self) if one.status == "not judged"}
        lines += [f"Not judged, as {one}: {reason}" for reason, one in list(reasons.items())[-3:]]
        lines += self._backward_lines()
        if wrong := self.first_wrong:
            layers = list(dict.fromkeys(one.layer for one in self._wrong))
            which = ", in its backward pass" * (wrong.wrong_pass == "backward")
            lines += [
                f"The first wrong one is {wrong}{which}.",
                f"Wrong layers: {', '.join(layers[:8])}{', ...' * (len(layers) > 8)}",
                wrong.text,
            ]
        return "\n".join(lines)

    def assert_right(self) -> None:
        """Raises Failed if a call was wrong, and NoVerdict unless most of the calls were judged. It
        warns if any was not."""
        __tracebackhide__ = True
        if self.first_wrong:
            raise Failed(repr(self))
        if not self:
            raise NoVerdict(
                "no attention call was seen; those inside torch.compile or a custom kernel are hidden"
            )
        if 2 * sum(one.status == "right" for one in self) <= len(self):
            raise NoVerdict(repr(self))
        if any(one.status != "right" or one.gradients == "not judged" for one in self):
            warnings.warn(repr(self), stacklevel=2)

    def check(self, kernel: object = None, *, call: WatchedCall | None = None, **options: Any) -> Report:
        """Runs `attnfuzz.check` on the shapes of one call, which by default is the first wrong one, or else
        the first. The kernel is by default the function that made that call."""
        __tracebackhide__ = True
        chosen = call or self.first_wrong or next((one for one in self if one._seen), None)
        if chosen is None:
            raise NoVerdict("no attention call was seen")
        seen = chosen._kept()
        kernel = kernel or _subject_for(seen)
        if kernel is None:
            raise NoVerdict(f"{chosen} has no function that attnfuzz could call by itself, so pass a kernel")
        options.setdefault("backward", chosen.wrong_pass == "backward")
        q, k, v = (seen.tensors[name] for name in "qkv")
        heads = 1 if seen.options["layout"] == "bhsd" else -2
        shapes = {"num_attention_heads": q.shape[heads], "num_key_value_heads": k.shape[heads]}
        shapes |= {"head_dim": q.shape[-1], "v_head_dim": v.shape[-1], "dtype": type_name(q)}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.json")
            config.write_text(json.dumps(shapes))
            return check(kernel, like=config, **options)


def _subject_for(seen: "Seen") -> object:
    kernel, q = seen.kernel, seen.tensors["q"]
    if not callable(kernel):
        return kernel

    @subject(
        layout="bhsd",
        dtypes=[q.dtype],
        head_dims={q.shape[-1], seen.tensors["v"].shape[-1]},
        features=["causal", "scale", "gqa", "v_head_size"],
        without=["empty_requests", "rows_without_keys", "far_offsets", "fused_kv"],
        lengths=["same_q", "same_kv", "q_within_kv"],
        arithmetic=seen.options["arithmetic"] or [],
    )
    def attention(call: Call) -> Any:
        return kernel(call)

    return attention


@contextlib.contextmanager
def watch(
    *, raises: bool = True, rows: int | None = None, keep: bool = False, backward: bool = True
) -> Iterator[Calls]:
    """Judges each attention call that a PyTorch or Hugging Face model makes inside the block.

    At the end of the block it calls `Calls.assert_right`, unless `raises` is false. With `rows`, only that
    many rows of each call are judged. The tensors of the first call and of the first few wrong ones are
    kept, or with `keep` those of all. If `backward()` runs inside the block, each call's gradients are
    judged too, unless `backward` is false.
    """
    __tracebackhide__ = True
    from attnfuzz._watch.hooks import Hooks

    if rows is not None and rows < 1:
        raise ValueError("rows must be 1 or more")
    calls = Calls(rows, keep)
    with Hooks(calls.add, backward).installed():
        yield calls
    if raises:
        calls.assert_right()
