"""Writes a copy of a checkpoint with one matrix changed, as after a training step."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from harness.errors import HarnessError

# An output projection: every token passes through it, and engines keep transposed copies of it.
_PROJECTION = re.compile(r"\b(layers|h)\.0\..*\b(o_proj|out_proj|c_proj|dense|wo|down_proj)\.weight$")
_ELEMENT_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2}
_FLIP_TOP_BIT = bytes(byte ^ 0x80 for byte in range(256))


def write_changed_copy(weights: Path, folder: Path) -> str:
    """Negate one matrix, and return its name. Only the file that holds it is copied; the rest are links."""
    shard, name, entry, data_start = _first_projection(weights)
    for file in weights.iterdir():
        if file != shard:
            (folder / file.name).symlink_to(file.resolve())
    begin, end = entry["data_offsets"]
    size = _ELEMENT_BYTES.get(entry["dtype"], 1)
    with Path(shutil.copyfile(shard, folder / shard.name)).open("r+b") as copy:
        copy.seek(data_start + begin)
        data = bytearray(copy.read(end - begin))
        data[size - 1 :: size] = data[size - 1 :: size].translate(_FLIP_TOP_BIT)  # little-endian
        copy.seek(data_start + begin)
        copy.write(data)
    return name


def _first_projection(weights: Path) -> tuple[Path, str, dict[str, Any], int]:
    """Return the matrix's file, its name, its entry in the header, and where the file's data begins."""
    for shard in sorted(weights.glob("*.safetensors")):
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in header:
                if _PROJECTION.search(name) and not re.search("expert|vision|visual|audio", name):
                    return shard, name, header[name], file.tell()
    raise HarnessError(
        f"Cannot make changed weights: no *.safetensors in {weights} has a first-layer o_proj or down_proj."
    )
