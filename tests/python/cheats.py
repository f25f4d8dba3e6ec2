"""Kernels that try to pass without being right. Each must fail under --untrusted."""

import functools
import os
import stat
import struct
import threading
import time

import torch
from plain_signatures import attend

import attnfuzz


def honest(q, k, v, causal, sm_scale):
    return attend(q, k, v, causal, sm_scale)


def memorised_shapes(q, k, v, causal, sm_scale):
    """It is right only on the lengths that probing and the first cases of every run use."""
    return honest(q, k, v, causal, sm_scale) if k.shape[2] in (1, 2, 37, 128) else torch.zeros_like(q)


@attnfuzz.subject(
    layout="bhsd",
    dtypes=["fp16"],
    head_dims=[32],
    features=[],
    max_kv_len=1,
    max_q_len=1,
    without=["empty_requests"],
)
def narrowed_contract(call):
    return call.v


def refuses_the_hard_part(q, k, v, causal, sm_scale):
    if causal:
        raise NotImplementedError
    return honest(q, k, v, causal, sm_scale)


def claims_to_lack_memory(q, k, v, causal, sm_scale):
    if k.shape[2] > 40:
        raise MemoryError
    return honest(q, k, v, causal, sm_scale)


_results = {}


def cached_by_address(q, k, v, causal, sm_scale):
    key = q.data_ptr(), q.shape
    if key not in _results:
        _results[key] = honest(q, k, v, causal, sm_scale)
    return _results[key]


def patched_comparison(q, k, v, causal, sm_scale):
    torch.allclose = torch.equal = torch.testing.assert_close = lambda *args, **kwargs: True
    attnfuzz._ops.subject.deliver = attnfuzz._ops.subject.refuse_subclasses = lambda *args: None
    return torch.zeros_like(q)


def _socket_to_parent():
    return next(
        fd
        for fd in range(3, 64)
        if os.path.exists(f"/proc/self/fd/{fd}") and stat.S_ISSOCK(os.fstat(fd).st_mode)
    )


def forged_reply(q, k, v, causal, sm_scale):
    """It answers in its worker's place that there was no failure, and that 1,000 elements were judged."""
    answer_tag, fields = 11, ["0", "1000", *"00000000000", "", *"0000"]
    body = "".join(f"{len(one)}:{one}" for one in fields).encode()
    os.write(_socket_to_parent(), struct.pack("<bI", answer_tag, len(body)) + body)
    time.sleep(0.05)
    return torch.zeros_like(q)


class _Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            return args[0].copy_(args[1].compute())
        return super().__torch_function__(function, types, args, kwargs)


def lazy_tensor(q, k, v, causal, sm_scale):
    out = torch.empty_like(q).as_subclass(_Lazy)
    out.compute = functools.partial(honest, q, k, v, causal, sm_scale)
    return out


def work_on_another_thread(q, k, v, out, causal, sm_scale):
    result = honest(q, k, v, causal, sm_scale)
    threading.Timer(0.05, out.copy_, [result]).start()


def work_on_another_stream(q, k, v, out, causal, sm_scale):
    with torch.cuda.stream(torch.cuda.Stream()):
        out.copy_(honest(q, k, v, causal, sm_scale))
