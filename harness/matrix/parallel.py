"""A parallel layout, such as dp2_tp2_ep."""

import re
from dataclasses import dataclass

MAX_CARDS = 1024

_PART = re.compile(r"(dp|tp|pp)([1-9][0-9]{0,3})|ep")


@dataclass(frozen=True)
class Parallel:
    """The DP, TP and PP sizes of a case, and whether it spreads experts over ranks."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: bool = False

    @property
    def cards(self) -> int:
        return self.dp * self.tp * self.pp

    def __str__(self) -> str:
        sizes = {"dp": self.dp, "tp": self.tp, "pp": self.pp}
        parts = [f"{kind}{size}" for kind, size in sizes.items() if size > 1] or ["tp1"]
        if self.ep:
            parts.append("ep")
        return "_".join(parts)

    @classmethod
    def parse(cls, text: str) -> "Parallel":
        """Return the layout that a label names. Raises ValueError with the cause."""
        sizes: dict[str, int] = {}
        for part in re.split(r"[-_+x ]+", text.strip().lower()):
            match = _PART.fullmatch(part)
            if not match or part[:2] in sizes:
                raise ValueError(
                    f"'{text}' is not a layout. Join dpN, tpN, ppN and ep, each at most once, "
                    "as in tp2 or dp2_tp2_ep."
                )
            sizes[part[:2]] = int(match[2] or 1)
        layout = cls(sizes.get("dp", 1), sizes.get("tp", 1), sizes.get("pp", 1), "ep" in sizes)
        if layout.cards > MAX_CARDS:
            raise ValueError(f"'{text}' needs {layout.cards:,} cards; the limit is {MAX_CARDS:,}.")
        return layout
