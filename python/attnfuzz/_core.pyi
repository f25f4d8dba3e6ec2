from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

version: str

class Error(ValueError): ...

class Tensor:
    """A view of one of the harness's buffers, valid until the case ends."""

    shape: list[int]
    strides: list[int]
    dtype: str
    itemsize: int
    on_gpu: bool
    address: int
    def dlpack(self) -> Any: ...
    def dlpack_words(self) -> Any:
        """bf16 and FP8 come as unsigned words."""

    def numpy(self) -> NDArray[Any]:
        """bf16 and FP8 come as unsigned words here too."""

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], /) -> Tensor:
        """Returns another view that starts at the same element."""

_Arrays = Sequence[tuple[str, str, NDArray[Any]]]
_Texts = Sequence[tuple[str, str]]
_Answers = NDArray[np.float64]

def judge(arrays: _Arrays, texts: _Texts, rows: int | None, threads: int, /) -> tuple[str, str, str]:
    """Returns the result as JSON, the lines of its finding, and those of its scope.

    Each array comes as its name, the name of its type, and its elements as unsigned words.
    """

def evaluate(
    arrays: _Arrays, texts: _Texts, allocate: Callable[[tuple[int, ...]], _Answers], threads: int, /
) -> tuple[str, _Answers, _Answers]:
    """Returns Q's layout, and the output and log-sum-exp as [value or bound, batch, token, head, column]."""

def evaluate_gradients(
    arrays: _Arrays, texts: _Texts, with_dmask: bool, allocate: Callable[[tuple[int, ...]], _Answers], /
) -> dict[str, tuple[str, list[int], _Answers]]:
    """Returns the layout, the shape and the answers of each gradient. The arrays include dout."""

def primal_named(name: str, /) -> str | None:
    """Returns the role of the tensor whose gradient has this name, such as "q" for "grad_q"."""

def is_known_name(name: str, /) -> bool: ...
def serve(worker: object, /) -> int:
    """Runs a worker's main loop, which calls the methods of a `_worker.main.Worker`."""

def report_progress() -> None: ...
def rehearse(case: str, contract: str, visit: Callable[[str, dict[str, Any]], None], /) -> None:
    """Lays out a case in host memory, and shows `visit` each step's name and fields. It judges nothing."""

def options() -> list[tuple[str, str, str, bool, object]]: ...
def formats() -> list[tuple[str, str, int, float, dict[str, float]]]: ...
def values_of_words(format_name: str, /) -> list[float]:
    """Returns the value of each bit pattern of a format that has at most 16 bits."""

def check_contract(contract: str, /) -> None: ...
def amended_contract(base: str, changes: str, /) -> str: ...
