"""A row of the table that speed.py prints."""

from dataclasses import dataclass

COLUMNS = ["Work", "Size", "Ours", "Against", "Ratio", "Target"]


@dataclass(frozen=True)
class Row:
    cells: list[str]
    met: bool | None
    """None if it was not measured."""

    @staticmethod
    def ratio(work: str, size: str, ours: str, against: str, ratio: float, least: float | None) -> "Row":
        """A row whose `least` is None has no target."""
        if least is None:
            return Row([work, size, ours, against, f"{ratio:.2f}", ""], True)
        return Row([work, size, ours, against, f"{ratio:.2f}", f"at least {least:g}"], ratio >= least)

    @staticmethod
    def timed(work: str, size: str, ours: float, peer: str, theirs: float, least: float | None) -> "Row":
        """Compares two times in seconds."""
        ours_text, theirs_text = (f"{1e6 * one:,.{int(one < 1e-4)}f} µs" for one in (ours, theirs))
        return Row.ratio(work, size, ours_text, f"{peer}: {theirs_text}", theirs / ours, least)

    @staticmethod
    def needs_gpu(work: str) -> "Row":
        return Row([work, "", "not measured: no GPU", "", "", ""], None)

    def __str__(self) -> str:
        return "| " + " | ".join(self.cells) + (", **missed** |" if self.met is False else " |")
