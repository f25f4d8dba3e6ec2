"""Writes the glue for a function that attnfuzz cannot call by itself, for the user to complete."""

from attnfuzz._ops.attention import families, recognise
from attnfuzz._signature import REQUIRED, Parameters

# The word "block" alone is no hint, because it usually names the size of a tile.
_PAGED_HINTS = ("table", "page", "cache", "block_ids", "kv_indices")
_PACKED_HINTS = ("cu_", "start", "indptr", "offset")


def skeleton(name: str, parameters: Parameters) -> str:
    """Fills in the parameters whose names are known, and marks the other required ones."""
    known = {
        spelling: one.value
        for family in (families.PAGED_DECODE, families.PACKED_PROMPTS, families.VARLEN)
        for one in family.arguments
        for spelling in one.names.split()
        if one.value and one.when != "False"
    }
    for unused in recognise.unused_tensors(parameters):
        del known[unused]
    unknown = [one for one in parameters if one.lower() not in known and parameters[one].default is REQUIRED]
    values = {one: known[one.lower()] for one in parameters if one.lower() in known}
    # Q, K and V nearly always come first.
    missing = [value for value in ("call.q", "call.k", "call.v") if value not in values.values()]
    guessed = dict(zip(unknown, missing, strict=False))
    lines = []
    for one, parameter in parameters.items():
        value = values.get(one) or guessed.get(one) or ("..." if one in unknown else None)
        note = "  # This is a guess." if one in guessed else "  # Fill this in." if value == "..." else ""
        if "call.window_left" in (value or ""):
            note = "  # It is -1 if there is none, and does not count a row's own key."
        if value is not None or parameter.positional:
            keyword = "" if parameter.positional else f"{one}="
            lines.append(f"        {keyword}{value or repr(parameter.default)},{note}")
    words = " ".join(parameters).lower()
    is_paged, is_packed = (any(hint in words for hint in hints) for hints in (_PAGED_HINTS, _PACKED_HINTS))
    used = " ".join(values.values())
    features = [one for one in ("causal", "scale", "softcap", "sinks") if f"call.{one}" in used]
    features += ["window"] * ("call.window_left" in used) + ["paged"] * is_paged
    layout = "thd" if is_paged or is_packed else "bhsd"
    rest = ', without=["packed"]' * is_paged
    return "\n".join(
        [
            "import attnfuzz",
            "",
            "# layout is the order of Q's axes. List only the features that the kernel has.",
            f'@attnfuzz.subject(layout="{layout}", features={features}{rest})'.replace("'", '"'),
            "def checked(call: attnfuzz.Call):",
            f"    return {name}(",
            *lines,
            "    )",
        ]
    )
