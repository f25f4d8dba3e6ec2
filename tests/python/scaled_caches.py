"""A reader and a writer of scaled caches, written from the formats' definitions. ml_dtypes supplies the
number formats, so a subject that passes with them shows that attnfuzz gives each code the same value."""

import ml_dtypes
import numpy as np
import torch

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
# Each format has a code, the columns of a block, a type of scale, a place for it, and some bf16 columns.
FORMATS = {
    "int8": (np.int8, None, np.float32, "apart", 0),
    "fp8_inline": (E4M3, None, np.float32, "after", 0),
    "mxfp8": (E4M3, 32, E8M0, "apart", 0),
    "mxfp4": (E2M1, 32, E8M0, "apart", 0),
    "nvfp4": (E2M1, 16, E4M3, "apart", 0),
    "nvfp4_interleaved": (E2M1, 16, E4M3, "interleaved", 0),
    "q8_0": (np.int8, 32, np.float16, "before", 0),
    "q4_0": ("q4", 32, np.float16, "before", 0),
    "flashmla_584": (E4M3, 64, E8M0, "page end", 64),
}
LARGEST = {np.int8: 127, E4M3: 448, E2M1: 6, "q4": 8}


def decode(raw, kind):
    return torch.from_numpy(raw.contiguous().numpy().view(kind).astype(np.float32))


def encode(values, kind):
    return torch.from_numpy(values.contiguous().numpy().astype(kind).view(np.uint8))


class ScaledCache:
    """K or V, as byte views of its codes [..., block, byte], its scales likewise, and its bf16 columns."""

    def __init__(self, call, name, fault):
        self.code, block, self.scale, place, wide = FORMATS[call.scaled_format]
        self.fault, descale = fault, getattr(call, f"{name}_descale")
        self.descale = 1 if descale is None or fault == "no_descale" else descale[0, 0]
        self.is_interleaved = place == "interleaved" and name == "v" and fault != "plain_scale_order"
        rows, self.coded = getattr(call, name), call.q.shape[-1] - wide
        self.blocks = blocks = self.coded // (block or self.coded)
        code_bytes = self.coded // 2 if self.code in (E2M1, "q4") else self.coded
        if place == "page end":
            pages, shape = rows.flatten(1), rows.shape[1:3]
            end = shape.numel() * (code_bytes + 2 * wide)
            rows, scales = (part.unflatten(1, (*shape, -1)) for part in (pages[:, :end], pages[:, end:]))
            self.scales = scales[..., :blocks, None]
        self.codes, self.wide = rows[..., :code_bytes].unflatten(-1, (blocks, -1)), rows[..., code_bytes:]
        if place == "before":
            whole = rows.unflatten(-1, (blocks, -1))
            self.scales, self.codes = whole[..., :2], whole[..., 2:]
        elif place == "after":
            self.scales = rows[..., None, code_bytes:]
        elif place != "page end":
            owner = "k" if fault == "v_takes_scales_of_k" else name
            self.scales = getattr(call, f"{owner}_scale")[..., None].view(torch.uint8)
        self.wide = self.wide[..., : 2 * wide]

    def scale_index(self, outer, slot):
        slot, block = slot[:, None, None], torch.arange(self.blocks)
        if self.is_interleaved:
            flat = 4 * self.blocks * (slot // 4) + 4 * block + slot % 4
            slot, block = flat // self.blocks, flat % self.blocks
        return outer[:, None, None], slot, torch.arange(self.codes.shape[2])[:, None], block

    def __getitem__(self, where):
        raw, scales = self.codes[where], decode(self.scales[self.scale_index(*where)], self.scale)
        halves = [raw >> 4, raw & 15] if self.fault == "nibbles_exchanged" else [raw & 15, raw >> 4]
        if self.code == "q4":
            codes = torch.cat(halves, -1) - 8.0
        else:
            codes = decode(torch.stack(halves, -1).flatten(-2) if self.code is E2M1 else raw, self.code)
        scales = scales[..., :1, :] if self.fault == "first_scale_of_row" else scales
        wide = decode(self.wide[where], ml_dtypes.bfloat16)
        return torch.cat([(codes * scales).flatten(-2), wide], -1) * self.descale

    def __setitem__(self, where, rows):
        rows, top = rows.float() / self.descale, LARGEST[self.code]
        values = rows[..., : self.coded].unflatten(-1, (self.blocks, -1))
        extreme = values.gather(-1, values.abs().argmax(-1, keepdim=True))
        wanted = extreme / -top if self.code == "q4" else extreme.abs() / top
        if self.scale is E8M0:
            wanted = wanted.clamp(min=2**-100).log2().ceil().exp2()
        raw_scales = encode(wanted * (4 if self.fault == "coarse_scales" else 1), self.scale)
        scales = decode(raw_scales, self.scale)
        codes = torch.where(scales != 0, values / scales, 0).clamp(-top, top - (self.code == "q4"))
        codes = codes.round() if self.code in (np.int8, "q4") else codes
        raw = (codes + 8).byte() if self.code == "q4" else encode(codes, self.code)
        if self.code in (E2M1, "q4"):
            low, high = raw.chunk(2, -1) if self.code == "q4" else (raw[..., ::2], raw[..., 1::2])
            raw = low | high << 4
        raw = raw ^ 1 if self.fault == "codes_off_by_one" else raw
        self.codes[where], self.wide[where] = raw, encode(rows[..., self.coded :], ml_dtypes.bfloat16)
        if self.fault != "scales_not_written":
            self.scales[self.scale_index(*where)] = raw_scales
