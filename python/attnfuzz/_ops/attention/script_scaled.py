"""Tells a script where the bytes of a scaled cache lie. docs/reference/scaled-caches.md defines that."""

from __future__ import annotations

from typing import Any, NamedTuple

from attnfuzz._ops.attention.call import Call


class ScaledFormat(NamedTuple):
    code: str
    scale: str
    block: int = 0
    place: str = "apart"
    wide_columns: int = 0
    powers_of_two: bool = False
    has_descale: bool = False


# A test compares this table with that of problem/tensor/scaled_format.hpp.
NAMED_FORMATS = {
    "int8": ScaledFormat("int8", "fp32"),
    "int8_inline": ScaledFormat("int8", "fp32", 0, "after_codes"),
    "fp8": ScaledFormat("e4m3", "fp32"),
    "fp8_inline": ScaledFormat("e4m3", "fp32", 0, "after_codes"),
    "mxfp8": ScaledFormat("e4m3", "e8m0", 32),
    "mxfp4": ScaledFormat("e2m1", "e8m0", 32),
    "nvfp4": ScaledFormat("e2m1", "e4m3", 16, has_descale=True),
    "nvfp4_interleaved": ScaledFormat("e2m1", "e4m3", 16, "interleaved", has_descale=True),
    "q8_0": ScaledFormat("int8", "fp16", 32, "before_each_block"),
    "q4_0": ScaledFormat("uint4", "fp16", 32, "before_each_block"),
    "flashmla_656": ScaledFormat("e4m3", "fp32", 128, "after_codes", 64, powers_of_two=True),
    "flashmla_584": ScaledFormat("e4m3", "e8m0", 64, "page_end", 64),
    "flashmla_528": ScaledFormat("e4m3", "e8m0", 32, "after_codes"),
}


class ScaledCache:
    """K or V of one call. Its expressions are in terms of a request b, a position p and a head h."""

    def __init__(self, call: Call, compute: dict[str, Any], name: str) -> None:
        stated, heads = compute["scaled"]["format"], compute["heads"]
        self.format = own = NAMED_FORMATS[stated] if isinstance(stated, str) else ScaledFormat(**stated)
        self._call, self._name, self._heads = call, name, heads["kv"]
        self._coded = heads.get("v_size" if name == "v" else "qk_size", heads["qk_size"]) - own.wide_columns
        self._block = own.block or self._coded
        self._blocks = self._coded // self._block
        self._of_block = self._block // (2 if own.code in ("e2m1", "uint4") else 1)
        self._of_scale = {"fp32": 4, "fp16": 2}.get(own.scale, 1)
        self._is_interleaved = own.place == "interleaved" and name == "v"
        # These are the bytes of a row in the two parts of a page that has its scales at the end.
        self._data = self._blocks * self._of_block + 2 * own.wide_columns
        self._padded_scales = -(-self._blocks * self._of_scale // 8) * 8

    def slots_of(self, slot: int, in_scale_tensor: bool) -> list[int]:
        """Returns the entries of a page's token axis in which the bytes of this slot lie."""
        if self._is_interleaved and in_scale_tensor:
            blocks = self._blocks
            return [(4 * (slot // 4 * blocks + block) + slot % 4) // blocks for block in range(blocks)]
        if self.format.place != "page_end":
            return [slot]
        data, scales = self._data, self._padded_scales
        first_scale = self._call.page_size * data + slot * scales
        ends = (slot * data, (slot + 1) * data - 1, first_scale, first_scale + scales - 1)
        return [byte // (data + scales) for byte in ends]

    def places(self, slot: str) -> list[str]:
        """Returns a row's codes, and then its scales if they lie elsewhere. Each can be assigned to."""
        name, size, blocks = self._name, self._call.page_size, self._blocks
        if self.format.place == "page_end":
            page, row = (
                f"call.{name}[call.pages[b][p // {size}]].reshape(-1)",
                f"(p % {size} * {self._heads} + h)",
            )
            first_scale = f"{size * self._heads * self._data} + {row} * {self._padded_scales}"
            return [
                f"{page}[{row} * {self._data} :][:{self._data}]",
                f"{page}[{first_scale} :][:{blocks * self._of_scale}]",
            ]
        if self._is_interleaved:
            flat = f"4 * (p % {size} // 4 * {blocks} + n) + p % 4"
            rows, columns = (f"[({flat}) {how} {blocks} for n in range({blocks})]" for how in ("//", "%"))
            return [f"call.v[{slot}]", f"call.v_scale[call.pages[b][p // {size}]][{rows}, h, {columns}]"]
        return [f"call.{name}[{slot}]", *[f"call.{name}_scale[{slot}]"] * (self._call.k_scale is not None)]

    def check_lines(self, slot: str, new: str) -> list[str]:
        """Checks that the row in `slot` stands for the values of `new`."""
        own, name, of_block, of_scale = self.format, self._name, self._of_block, self._of_scale
        row, *outside = self.places(slot)
        lines = [f"row, given = {row}.tolist(), {new}.tolist()"]
        if own.has_descale:
            lines.append(f"given = [one / float(call.{name}_descale[0, 0]) for one in given]")
        lines += [f"scales = {one}.tolist()" for one in outside]
        codes, scales = f"row[n * {of_block} :]", f"scales[n * {of_scale} :]"
        if own.place == "after_codes":
            scales = f"row[{self._blocks * of_block} + n * {of_scale} :]"
        elif own.place == "before_each_block":
            codes, scales = (f"row[n * {of_scale + of_block}{more} :]" for more in (f" + {of_scale}", ""))
        scale = f'value_of("{own.scale}", int.from_bytes({scales}[:{of_scale}], "little"))'
        is_decoded = self._call.k_scale is not None and own.scale != "e8m0"
        rounding = "e8m0" if own.powers_of_two else own.scale
        lines += [
            f"for n in range({self._blocks}):",
            f"    codes, values = {codes}[:{of_block}], given[n * {self._block} :][:{self._block}]",
            f"    scale = {'scales[n]' if is_decoded else scale}",
            f'    name = f"block {{n}} of {name} for request {{b}}, position {{p}}, head {{h}}"',
            f'    check_quantised(codes, scale, values, "{own.code}", "{rounding}", name)',
        ]
        if own.wide_columns:
            wide = f'array(given[{self._coded}:], "bfloat16").tolist()'
            stored = f'memoryview(bytes(row[-{2 * own.wide_columns}:])).cast("H")'
            same = f'[value_of("fp32", bits << 16) for bits in {stored}] == {wide}'
            lines.append(f'assert {same}, f"the bf16 columns of key {{p}} of request {{b}} are wrong"')
        return lines
