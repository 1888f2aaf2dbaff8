"""A parallel layout, such as dp2_tp2_ep, or a prefiller's and a decoder's, such as p_tp2_d_dp2_ep."""

import re
from dataclasses import dataclass, replace

MAX_CARDS = 1024

PREFILL, DECODE = "prefill", "decode"
ROLES = (PREFILL, DECODE)

# The `vllm serve` options that say how a pair is joined.
TRANSFER = "kv-transfer-config"
EXTERNAL_DP = "data-parallel-external-lb"

_PART = re.compile(r"(?P<kind>dp|tp|pp|pcp)(?P<size>[1-9][0-9]{0,3})|ep")
_PAIR = re.compile(r"([1-9][0-9]{0,2})?p_(.+?)_([1-9][0-9]{0,2})?d_(.+)")


@dataclass(frozen=True)
class Parallel:
    """The DP, TP, PP and prefill context parallel sizes of a case, and whether it spreads experts over ranks.

    With disaggregated prefill these are a decoder's, since a decoder answers the requests.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: bool = False
    pcp: int = 1
    prefill: "Parallel | None" = None  # a prefiller's layout, if the case is a pair
    prefillers: int = 1
    decoders: int = 1

    @property
    def cards(self) -> int:
        cards = self.decoders * self.dp * self.cards_per_rank
        if self.prefill:
            cards += self.prefillers * self.prefill.cards
        return cards

    @property
    def cards_per_rank(self) -> int:
        """Return the cards of one DP rank."""
        return self.tp * self.pp * self.pcp

    @property
    def roles(self) -> dict[str, "Parallel"]:
        """Return the layout of one prefiller and of one decoder, or nothing if this is not a pair."""
        if not self.prefill:
            return {}
        return {PREFILL: self.prefill, DECODE: replace(self, prefill=None, prefillers=1, decoders=1)}

    def copies(self, role: str) -> int:
        """Return how many prefillers or decoders there are."""
        return self.prefillers if role == PREFILL else self.decoders

    def is_within(self, other: "Parallel") -> bool:
        """Return whether the other layout has all that this one has, and each size at least as large."""
        if self.prefill and not (other.prefill and self.prefill.is_within(other.prefill)):
            return False
        sizes = ("dp", "tp", "pp", "pcp", "ep", "prefillers", "decoders")
        return all(getattr(self, size) <= getattr(other, size) for size in sizes)

    def __str__(self) -> str:
        parts = []
        for role, layout in self.roles.items():
            count = self.copies(role)
            parts.append(f"{count if count > 1 else ''}{role[0]}_{layout}")
        if parts:
            return "_".join(parts)
        sizes = {"dp": self.dp, "tp": self.tp, "pp": self.pp, "pcp": self.pcp}
        parts = [f"{kind}{size}" for kind, size in sizes.items() if size > 1] or ["tp1"]
        if self.ep:
            parts.append("ep")
        return "_".join(parts)

    @classmethod
    def parse(cls, text: str) -> "Parallel":
        """Return the layout that a label names. Raises ValueError with the cause."""
        label = re.sub(r"[-_+x ]+", "_", text.strip().lower())
        if pair := _PAIR.fullmatch(label):
            layout = replace(
                _read_sizes(pair[4], text),
                prefill=_read_sizes(pair[2], text),
                prefillers=int(pair[1] or 1),
                decoders=int(pair[3] or 1),
            )
        else:
            layout = _read_sizes(label, text)
        if layout.cards > MAX_CARDS:
            raise ValueError(f"'{text}' needs {layout.cards:,} cards; the limit is {MAX_CARDS:,}.")
        return layout


def _read_sizes(label: str, written: str) -> Parallel:
    sizes: dict[str, int] = {}
    for part in label.split("_"):
        match = _PART.fullmatch(part)
        if not match or (match["kind"] or part) in sizes:
            raise ValueError(
                f"'{written}' is not a layout. Join dpN, tpN, ppN, pcpN and ep, each at most once, "
                "as in tp2 or dp2_tp2_ep. A prefiller and a decoder are written as p_tp2_d_dp2_ep."
            )
        sizes[match["kind"] or part] = int(match["size"] or 1)
    dp, tp, pp, pcp = (sizes.get(kind, 1) for kind in ("dp", "tp", "pp", "pcp"))
    return Parallel(dp, tp, pp, "ep" in sizes, pcp)
