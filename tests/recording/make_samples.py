"""Writes samples/: small calls of PyTorch and JAX on the CPU, saved as people save them.

The tests need none of those libraries, only the files. Run this again to add one.
"""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention as sdpa

SAMPLES = Path(__file__).parent / "samples"


def inputs(batch, heads, kv_heads, rows, keys, dtype=torch.bfloat16):
    """[B, H, S, D]"""
    shapes = [(batch, heads, rows, 8), (batch, kv_heads, keys, 8), (batch, kv_heads, keys, 8)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def words(tensor):
    return tensor.contiguous().view(torch.uint16).numpy()


def from_pytorch():
    q, k, v = inputs(1, 2, 2, 3, 7)
    out = sdpa(q, k, v, is_causal=True)
    tensors = {"query": q, "key": k, "value": v, "attn_output": out}
    save_file(tensors, SAMPLES / "is-causal.safetensors", {"is_causal": "True"})
    torch.save(tensors, SAMPLES / "torch-save.pt")
    np.savez(
        SAMPLES / "words.npz", q=words(q), k=words(k), v=words(v), o=words(out), is_causal=True, scale=None
    )

    # With the 64-bit sizes and offsets of a file past 2 GiB.
    with mock.patch("zipfile.ZIP64_LIMIT", 0), np.load(SAMPLES / "words.npz") as small:
        np.savez_compressed(SAMPLES / "zip64.npz", **{name: small[name] for name in small if name != "scale"})

    q, k, v = inputs(2, 4, 2, 5, 6, torch.float16)
    mask = torch.rand(2, 1, 5, 6) < 0.6
    mask[0, 0, 1] = False
    out = sdpa(q, k, v, attn_mask=mask, scale=0.5, enable_gqa=True)
    widened = {name: x.float().numpy() for name, x in {"q": q, "k": k, "v": v, "out": out}.items()}
    np.savez_compressed(SAMPLES / "boolean-mask.npz", **widened, attn_mask=mask.numpy(), scale=0.5)

    # As a Hugging Face model has it: left padding at the type's lowest number, and the heads joined again.
    q, k, v = inputs(2, 2, 2, 6, 6)
    keep = torch.ones(6, 6, dtype=torch.bool).tril() & (
        torch.arange(6) >= torch.tensor([0, 2])[:, None, None, None]
    )
    mask = torch.zeros(2, 1, 6, 6, dtype=q.dtype).masked_fill(~keep, torch.finfo(q.dtype).min)
    out = sdpa(q, k, v, attn_mask=mask).transpose(1, 2).reshape(2, 6, 16)
    tensors = {
        "query_states": q,
        "key_states": k,
        "value_states": v,
        "attention_mask": mask,
        "attn_output": out,
    }
    save_file(tensors, SAMPLES / "additive-mask.safetensors")

    # Square, so that only a flag can tell heads from tokens.
    q, k, v = inputs(1, 4, 4, 4, 4)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)
    tensors = {"q": q, "k": k, "v": v, "out": out.contiguous(), "lse": lse.contiguous()}
    save_file(tensors, SAMPLES / "square.safetensors", {"causal": "true"})

    q, k, v = (x[0].transpose(0, 1).contiguous() for x in inputs(1, 2, 2, 6, 6))
    heads_first = [x.transpose(0, 1).double() for x in (q, k, v)]
    exact = sdpa(*heads_first, is_causal=True).transpose(0, 1).contiguous()
    unmasked = sdpa(*heads_first).transpose(0, 1).contiguous()
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "out_ref": exact,
        "out_gpu": exact.bfloat16(),
        "out_npu": unmasked.bfloat16(),
    }
    save_file(tensors, SAMPLES / "three-outputs.safetensors", {"causal": "true"})


def from_jax():
    q, k, v = (jnp.asarray(x.transpose(1, 2).float().numpy(), jnp.bfloat16) for x in inputs(2, 4, 2, 6, 9))
    lengths = {
        "query_seq_lengths": np.array([6, 4], np.int32),
        "key_value_seq_lengths": np.array([9, 5], np.int32),
    }
    options = {"is_causal": True, "local_window_size": (2, 0)}
    out, lse = jax.nn.dot_product_attention(q, k, v, **lengths, **options, return_residual=True)
    folder = SAMPLES / "jax"
    folder.mkdir()
    for name, array in {"query": q, "key": k, "value": v, "out": out, "lse": lse}.items():
        np.save(folder / name, np.asfortranarray(array))
    for name, array in lengths.items():
        np.save(folder / name, array.astype(">i8"))
    (folder / "metadata.json").write_text(json.dumps(options))

    arrays = {"q": q, "k": k, "v": v, "out": jax.nn.dot_product_attention(q, k, v, is_causal=True)}
    dump = {name: np.asarray(x[:1], np.float32) for name, x in arrays.items()} | {"meta": {"is_causal": True}}
    np.save(SAMPLES / "pickled-dict.npy", dump)
    np.savez(SAMPLES / "pickled-options.npz", **dump)
    (SAMPLES / "plain.pkl").write_bytes(pickle.dumps(dump))


def main():
    torch.manual_seed(0)
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    from_pytorch()
    from_jax()


if __name__ == "__main__":
    main()
