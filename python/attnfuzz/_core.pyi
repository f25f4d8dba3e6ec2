from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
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

_Arrays = Sequence[tuple[str, str, NDArray[Any]]]
_Texts = Sequence[tuple[str, str]]
_Answers = NDArray[np.float64]

def judge(arrays: _Arrays, texts: _Texts, rows: int | None, threads: int, /) -> tuple[str, str, str]:
    """The result as JSON, the lines of its finding, and those of its scope.

    Each array comes as its name, the name of its type, and its elements as unsigned words.
    """

def evaluate(
    arrays: _Arrays, texts: _Texts, allocate: Callable[[tuple[int, ...]], _Answers], threads: int, /
) -> tuple[str, _Answers, _Answers]:
    """Q's layout, the output and the log-sum-exp. Both are [value or bound, batch, token, head, column]."""

def is_known_name(name: str, /) -> bool: ...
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
