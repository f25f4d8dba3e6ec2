"""Answers a Triton kernel's questions about the GPU while it runs in the interpreter.

Only code from a package that imports Triton gets these answers. PyTorch itself, and any other library, still
see a machine without a GPU. A script carries this file's source, so it imports nothing from attnfuzz.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

# An A100 has neither the instructions nor the descriptors of later GPUs, which the interpreter may lack too.
_A100 = SimpleNamespace(
    name="NVIDIA A100 (pretended)",
    major=8,
    minor=0,
    multi_processor_count=108,
    total_memory=40 << 30,
    shared_memory_per_block_optin=166_912,
    shared_memory_per_multiprocessor=167_936,
    warp_size=32,
    L2_cache_size=40 << 20,
)
_NEVER_TOLD = ("torch", "triton", "attnfuzz", "functorch")
_FACTORIES = "arange as_tensor empty empty_like empty_strided eye full full_like linspace ones ones_like rand"
_FACTORIES += " randint randn tensor zeros zeros_like"
_told: set[str] = set()


def _imports_triton(scope: dict[str, Any]) -> bool:
    return any(isinstance(scope.get(name), ModuleType) for name in ("triton", "tl"))


def _is_told(depth: int = 2) -> bool:
    scope = sys._getframe(depth).f_globals
    package = str(scope.get("__name__")).partition(".")[0]
    # The adapters of ready subjects already handle a machine without a GPU.
    if package in _NEVER_TOLD or "triton" not in sys.modules or "attnfuzz.ready" in sys.modules:
        return False
    if package not in _told:
        own = (vars(one) for name, one in list(sys.modules.items()) if name.startswith(f"{package}."))
        if _imports_triton(scope) or any(map(_imports_triton, own)):
            _told.add(package)
            pretend_tensors()
    return package in _told


def _answering(real: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (answer if _is_told() else real)(*args, **kwargs)

    return either


class _Device(str):
    """PyTorch reads this as the string "cpu", and the kernel's own checks as a CUDA device."""

    type, index = "cuda", 0  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Device) or str(other).startswith("cuda")

    __hash__ = str.__hash__


def _on_host(value: Any) -> Any:
    is_device = isinstance(value, str | sys.modules["torch"].device)
    return "cpu" if is_device and (isinstance(value, _Device) or str(value).startswith("cuda")) else value


def _redirected(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def on_host(*args: Any, **kwargs: Any) -> Any:
        return real(*map(_on_host, args), **{name: _on_host(one) for name, one in kwargs.items()})

    return _answering(real, on_host)


@functools.cache
def pretend_tensors() -> None:
    """torch.compile cannot trace these wrappers, so they wait until a kernel is known to need them."""
    import torch

    tensor, base = torch.Tensor, torch._C.TensorBase
    for name in _FACTORIES.split():
        setattr(torch, name, _redirected(getattr(torch, name)))
    for name in ("to", "new_empty", "new_full", "new_ones", "new_zeros"):
        setattr(tensor, name, _redirected(getattr(base, name)))
    tensor.cuda = _answering(base.cuda, lambda self, *args, **kwargs: self)
    tensor.get_device = _answering(base.get_device, lambda self: 0)
    tensor.is_cuda = property(lambda self: _is_told() or base.is_cuda.__get__(self))
    tensor.device = property(lambda self: _Device("cpu") if _is_told() else base.device.__get__(self))


def pretend_cuda(cuda: Any) -> None:
    """Patches the module torch.cuda."""
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "get_device_name": _A100.name,
        "get_device_capability": (_A100.major, _A100.minor),
        "get_device_properties": _A100,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(cuda, name, _answering(getattr(cuda, name), lambda *args, answer=answer, **kwargs: answer))
    # Index -1 makes these context managers do nothing, as they do for a tensor on the CPU.
    start = cuda.device.__init__
    cuda.device.__init__ = _answering(start, lambda self, device: start(self, -1))


def pretend_driver(module: Any) -> None:
    """Patches triton.runtime.driver, which finds no active driver without a GPU."""
    from triton.backends.compiler import GPUTarget

    properties = {
        "max_shared_mem": _A100.shared_memory_per_block_optin,
        "max_num_regs": 65_536,
        "multiprocessor_count": _A100.multi_processor_count,
        "warpSize": _A100.warp_size,
    }
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * _A100.major + _A100.minor, _A100.warp_size),
        get_active_torch_device=lambda: _Device("cpu"),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    config = type(module.driver)
    real = config.active
    config.active = property(lambda self: driver if _is_told() else real.__get__(self))
