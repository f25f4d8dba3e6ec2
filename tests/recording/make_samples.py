"""Writes samples/: small calls of PyTorch and JAX on the CPU, saved as people save them.

Those named for a serving kernel have its arguments, and PyTorch's answer in fp64.

The tests need none of those libraries, only the files. Run this again to add one. It also writes the
pickles among the fuzzer's seeds.
"""

import collections
import dataclasses
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention as sdpa

SAMPLES = Path(__file__).parent / "samples"
SEEDS = Path(__file__).parents[2] / "corpus/fuzz/recordings"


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


def attend(q, k, v, keep=None, scale=None):
    """One request of [tokens, heads, columns], causal unless `keep` is passed."""
    if keep is None:
        keep = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    heads_first = (x.double().transpose(0, 1) for x in (q, k, v))
    return sdpa(*heads_first, attn_mask=keep, scale=scale, enable_gqa=True).transpose(0, 1).bfloat16()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def save(name, tensors, **options):
    tensors = {key: x.contiguous() for key, x in tensors.items()}
    save_file(tensors, SAMPLES / f"{name}.safetensors", {key: str(x) for key, x in options.items()})


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    return tensor.float().numpy().astype(getattr(ml_dtypes, name))


# Two requests, of 3 rows each, and of 7 and 5 keys in pages of 4.
TABLE = ints([3, 1], [0, 2])
LENGTHS = ints(7, 5)


def attend_in_pages(q, k, v, keep=(None, None), scale=None):
    """`k` and `v` are [pages, slots, heads, columns]."""
    outs = []
    for b, length in enumerate(LENGTHS):
        keys, values = (x.double()[TABLE[b]].flatten(0, 1)[:length] for x in (k, v))
        outs.append(attend(q[3 * b : 3 * b + 3], keys, values, keep[b], scale))
    return torch.cat(outs)


def with_fp8():
    q, k, v = (normal(*shape, 8, dtype=torch.float8_e4m3fn) for shape in [(6, 4), (12, 2), (12, 2)])
    descales = {f"{name}_descale": torch.rand(2, 2) + 0.4 for name in "qkv"}
    outs = []
    for b, keys in enumerate([slice(0, 7), slice(7, 12)]):
        of_q, of_k, of_v = (x[b, :, None].double() for x in descales.values())
        rows = q[3 * b : 3 * b + 3].double() * of_q.repeat_interleave(2, 0)
        outs.append(attend(rows, k[keys].double() * of_k, v[keys].double() * of_v))
    tensors = {"q": q, "k": k, "v": v, "out": torch.cat(outs), **descales}
    tensors |= {"cu_seqlens_q": ints(0, 3, 6), "cu_seqlens_k": ints(0, 7, 12)}
    save("fa3-fp8", tensors, causal=True, attention_chunk=0)
    save("fnuz", tensors | {"k": k.float().to(torch.float8_e4m3fnuz)}, causal=True)

    for name, dtype in {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}.items():
        q, k, v = normal(3, 2, 8), normal(5, 1, 8, dtype=dtype), normal(5, 1, 8, dtype=dtype)
        tensors = {"q": q, "k": k, "v": v, "out": attend(q, k.double() * 0.75, v.double() * 3)}
        arrays = {key: as_numpy(x) for key, x in tensors.items()}
        np.savez_compressed(SAMPLES / f"{name}.npz", **arrays, causal=True, k_scale=0.75, v_scale=3.0)

    q, (k, v) = normal(6, 2, 32), normal(2, 4, 4, 2, 32, dtype=torch.float8_e4m3fn)
    tensors = {
        "query": q,
        "key_cache": k.view(torch.uint8).reshape(4, 4, 2, 2, 16).permute(0, 2, 3, 1, 4),
        "value_cache": v.view(torch.uint8).permute(0, 2, 3, 1),
        "out": attend_in_pages(q, k.double() * np.float32(0.37), v.double() * 1.5),
        "block_tables": TABLE,
        "seq_lens": LENGTHS,
        "query_start_loc": ints(0, 3, 6),
        "k_scale": torch.tensor(0.37),
        "v_scale": torch.tensor(1.5),
    }
    save("vllm-v0", tensors, causal=True, kv_cache_dtype="fp8")


def with_mla():
    q, cache = normal(6, 4, 12), normal(4, 4, 1, 12)
    out = attend_in_pages(q, cache, cache[..., :8], scale=0.5)
    tensors = {"q": q.view(2, 3, 4, 12), "k_cache": cache, "out": out.view(2, 3, 4, 8)}
    tensors |= {"block_table": TABLE, "cache_seqlens": LENGTHS}
    save("flashmla", tensors, causal=True, head_dim_v=8, softmax_scale=0.5)

    tensors = {"q_nope": q[..., :8], "q_pe": q[..., 8:], "out": out}
    tensors |= {"ckv_cache": cache[:, :, 0, :8], "kpe_cache": cache[:, :, 0, 8:], "kv_len_arr": LENGTHS}
    tensors |= {"qo_indptr": ints(0, 3, 6), "kv_indptr": ints(0, 2, 4), "kv_indices": TABLE.flatten()}
    folder = SAMPLES / "flashinfer-mla"
    folder.mkdir()
    for name, tensor in tensors.items():
        np.save(folder / name, as_numpy(tensor))
    (folder / "plan.json").write_text(json.dumps({"causal": True, "sm_scale": 0.5}))


def with_trees_and_chunks():
    q, (k, v) = normal(6, 2, 8), normal(2, 4, 4, 2, 8)
    draft = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool)
    keep = [torch.cat([torch.ones(3, n - 3, dtype=torch.bool), draft], 1) for n in LENGTHS]
    out = attend_in_pages(q, k, v, keep)
    starts = ints(0, 3, 6)

    tensors = {"q": q, "k": k, "v": v, "out": out, "qq_bias": draft.float().log()}
    tensors |= {"block_table": TABLE, "seqused_k": LENGTHS, "cu_seqlens_q": starts}
    save("vllm-tree", tensors, causal=True)

    bits = np.concatenate([np.packbits(x.flatten().numpy(), bitorder="little") for x in keep])
    tensors = {"q": q, "paged_kv_cache": torch.stack([k, v], 1).transpose(2, 3), "out": out}
    tensors |= {"packed_custom_mask": torch.from_numpy(bits), "qo_indptr": starts}
    tensors |= {"paged_kv_indptr": ints(0, 2, 4), "paged_kv_indices": TABLE.flatten()}
    save("flashinfer-tree", tensors | {"paged_kv_last_page_len": ints(3, 1)}, kv_layout="HND")

    slots = [(4 * TABLE[b, :, None] + torch.arange(4)).flatten()[:n] for b, n in enumerate(LENGTHS)]
    new = torch.cat([x[-3:] for x in slots])
    tensors = {"q_extend": q, "o_extend": out, "qo_indptr": starts, "kv_indptr": ints(0, 4, 6)}
    for name, cache in {"k": k.flatten(0, 1), "v": v.flatten(0, 1)}.items():
        tensors |= {f"{name}_extend": cache[new], f"{name}_buffer": cache.index_fill(0, new, 0)}
    tensors |= {"kv_indices": torch.cat([x[:-3] for x in slots]), "mask_indptr": ints(0, 21, 36)}
    save("sglang-tree", tensors | {"custom_mask": torch.cat([x.flatten() for x in keep])}, is_causal=True)

    keep = []
    for n in LENGTHS:
        keys = torch.arange(n)
        keep.append((keys // 3 == keys[-3:, None] // 3) & (keys <= keys[-3:, None]))
    tensors = {"queries": q, "kv_cache_fused": torch.stack([k, v], 3).flatten(2, 3)}
    tensors |= {"out": attend_in_pages(q, k, v, keep), "kv_lens": LENGTHS, "cu_q_lens": starts}
    tensors |= {"page_indices": ints(3, 1, 0, 2, 0, 0), "cu_kv_lens": ints(0, 8, 16)}
    save("sglang-jax-chunks", tensors, causal=1, attention_chunk_size=3)


def from_serving():
    torch.manual_seed(1)
    with_fp8()
    with_mla()
    with_trees_and_chunks()


@dataclasses.dataclass
class Options:
    is_causal: bool
    local_window_size: tuple
    device: torch.device


def save_seed(name, sample):
    """The fuzzer can change a zip file only if it has no checksums."""
    torch.serialization.set_crc32_options(False)
    torch.save(sample, SEEDS / name)
    torch.serialization.set_crc32_options(True)


def from_pickles():
    torch.manual_seed(2)
    # Q, K and V are views of one storage, with strides and offsets.
    q, k, v = normal(1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    keep = torch.tensor([True, True, False, True, True]).expand(1, 2, 5, 5)
    right = sdpa(q, k, v, attn_mask=keep, scale=0.25)
    call = {"q": torch.nn.Parameter(q), "k": k, "v": v, "attn_mask": keep, "scale": torch.tensor(0.25)}
    results = {"mine": {"out": right.flip(2)}, "reference": {"out": right}}
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        nested = {"inputs": collections.OrderedDict(call), **results, "dtype": q.dtype, "shape": q.shape}
        torch.save(nested, SAMPLES / "nested.pt")
        save_seed("torch-zip", nested)
    torch.save(call | {"out": right}, SAMPLES / "older.pt", _use_new_zipfile_serialization=False)
    (SAMPLES / "tensors.pkl").write_bytes(pickle.dumps(call | {"out": right}))
    (SAMPLES / "one-each").mkdir()
    for name, tensor in (call | {"out": right}).items():
        torch.save(tensor, SAMPLES / "one-each" / f"{name}.pt")

    arrays = {name: as_numpy(x) for name, x in {"q": q, "k": k, "v": v}.items()}
    near = torch.ones(5, 5, dtype=torch.bool).tril().triu(-1)
    options = Options(True, (np.int64(1), 0), torch.device("cpu"))
    with (SAMPLES / "layers.pkl").open("wb") as file:
        for protocol, mask in ((2, near), (5, None)):
            out = as_numpy(sdpa(q, k, v, attn_mask=mask))
            pickle.dump({**arrays, "out": out, "options": options, "layer": protocol}, file, protocol)

    q, (k, v) = normal(6, 2, 8), normal(2, 4, 4, 1, 8, dtype=torch.float8_e4m3fn)
    # The lengths and the table are lists, and the offsets are every second entry of a tensor.
    paged = {"q": jnp.asarray(as_numpy(q)), "k": k, "v": v, "block_table": TABLE.tolist(), "seq_lens": [7, 5]}
    out = attend_in_pages(q, k, v).float().numpy().transpose(1, 0, 2).copy().transpose(1, 0, 2)
    paged |= {"out": out, "cu_seqlens_q": ints(0, 9, 3, 9, 6)[::2], "causal": np.True_}
    torch.save(paged, SAMPLES / "fp8.pt", pickle_protocol=5)
    save_seed("torch-zip-paged", paged)
    for name in ("older.pt", "tensors.pkl", "layers.pkl", "pickled-dict.npy"):
        shutil.copy(SAMPLES / name, SEEDS / name.replace(".", "-"))


def main():
    torch.manual_seed(0)
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    from_pytorch()
    from_jax()
    from_serving()
    from_pickles()


if __name__ == "__main__":
    main()
