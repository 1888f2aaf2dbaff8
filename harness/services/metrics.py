"""What a server says of itself at /metrics, in Prometheus's text format."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Metrics:
    """One reading of /metrics."""

    text: str

    def series(self, name: str) -> list[tuple[str, float]]:
        """Return the labels and the value of each series of a metric."""
        found = re.findall(rf"^{re.escape(name)}(?:{{(.*)}})? (\S+)$", self.text, re.M)
        return [(labels, float(value)) for labels, value in found]

    def by_rank(self, name: str, label: str = "") -> dict[str, float]:
        """Return a metric's sum for each DP rank, over the series that have ``label``, as in `a="b"`."""
        totals: dict[str, float] = {}
        for labels, value in self.series(name):
            rank = _parse(labels).get("engine")
            if rank is not None and label in labels:
                totals[rank] = totals.get(rank, 0.0) + value
        return totals

    def total(self, name: str, label: str = "") -> float:
        return sum(self.by_rank(name, label).values())

    def since(self, before: "Metrics", counter: str, label: str = "") -> int:
        """Return by how much a counter rose since an earlier reading, on all DP ranks together."""
        return round(self.total(counter, label) - before.total(counter, label))

    def cache_setting(self, name: str) -> str:
        """Return a setting of the KV cache, such as `block_size`, or "" if the server does not know it."""
        for labels, _ in self.series("vllm:cache_config_info"):
            if (value := _parse(labels).get(name, "None")) != "None":
                return value
        return ""


def _parse(labels: str) -> dict[str, str]:
    return dict(re.findall(r'(\w+)="([^"]*)"', labels))
