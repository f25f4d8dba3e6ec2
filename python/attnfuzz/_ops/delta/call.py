"""The argument that a kernel of the delta rule receives."""

from dataclasses import dataclass
from typing import Literal

from attnfuzz._arrays import Array


@dataclass(frozen=True, repr=False, eq=False)
class Delta:
    """One call on N sequences. Its arrays are views of guarded memory, which ends with the call."""

    q: Array
    """[B, T, H, K], like k."""
    k: Array
    v: Array
    """[B, T, HV, V], like out."""
    g: Array
    """[B, T, HV], or [B, T, HV, K] with a gate for each channel."""
    beta: Array
    """[B, T, HV]"""
    out: Array
    cu_seqlens: Array | None
    """int32 [N + 1], with B = 1. If it is None, N is B."""
    initial_state: Array | None
    """[N, HV, K, V], or [N, HV, V, K] with `v_first`. None stands for zeros."""
    final_state: Array | None
    """None unless it is wanted. With `state_indices`, both states are one pool, which is updated in place."""
    state_indices: Array | None
    """int32 [N]: the slot that a sequence starts from, and that gets its final state. Or [N, W]: it starts
    from column num_accepted[n] - 1, and the state after its token t goes to column t."""
    num_accepted: Array | None
    has_initial_state: Array | None
    """bool [N]. Where it is false, the sequence starts from zeros, whatever its slot holds."""
    gate: Literal["log", "softplus", "bounded"]
    a_log: Array | None
    """fp32 [HV], unless the gate is "log"."""
    dt_bias: Array | None
    """fp32 [HV], or [HV * K] with a gate for each channel."""
    lower_bound: float | None
    scale: float
    l2norm: bool
    beta_sigmoid: bool
    negative_eigenvalues: bool
    """Beta goes up to 2, so its sigmoid is doubled."""
    v_first: bool
    stream: int
    """A cudaStream_t. With torch tensors it is also the current stream."""
