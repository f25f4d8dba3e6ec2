from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

version: str

class Error(ValueError): ...

class Tensor:
    """A view of one of the harness's buffers, valid until the case ends."""

    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def on_gpu(self) -> bool: ...
    @property
    def address(self) -> int: ...
    def dlpack(self) -> Any: ...
    def dlpack_words(self) -> Any:
        """bf16 and FP8 come as unsigned words."""

    def numpy(self) -> NDArray[Any]:
        """Likewise."""

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], /) -> Tensor:
        """Another view that starts at the same element."""

_Array = NDArray[Any]
_Floats = list[float]

class Problem:
    """Arrays are [token, head, column] in fp16, fp32, or bf16 or FP8 as unsigned words."""

    def __init__(
        self,
        requests: Sequence[tuple[_Array, _Array, _Array, _Array | None, _Floats, _Floats, _Floats, _Floats]],
        options: dict[str, Any],
        contract: str,
        /,
    ) -> None: ...
    def evaluate(
        self, out: _Array, out_bound: _Array, lse: _Array, lse_bound: _Array, threads: int, /
    ) -> None: ...
    def judge(
        self, outputs: Sequence[tuple[_Array, _Array | None]], threads: int, /
    ) -> tuple[int, int, int, float, str]: ...

def serve(load: Callable[[bytes], Sequence[object] | str], /) -> int:
    """The life of a worker. `load` gives a target's subjects, or says why it cannot."""

def report_progress() -> None: ...
def answer_once(answer: Callable[[str], str], /) -> None:
    """Answers the one request of a parent that started this process for it."""

def batch_of(case: str, /) -> tuple[Any, ...]:
    """The fields of a Batch."""

def rehearse(case: str, contract: str, visit: Callable[[dict[str, Any]], None], /) -> None: ...
def check_contract(contract: str, /) -> None: ...
def amended_contract(base: str, changes: str, /) -> str: ...
