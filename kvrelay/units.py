"""Rates, sizes and durations as people write them."""

import re

PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([A-Za-z/]*)\s*")


def parse_rate(text: object) -> float:
    """Bytes a second. The unit is required, because network people count bits and everyone else bytes."""
    number, unit = _split(text)
    if match := re.fullmatch(r"(?i:([kmgt]i?)?)((?i:bit(?:/s|ps)?)|bps|b/s|B(?:/s|ps)?)", unit):
        return number * PREFIXES[(match[1] or "").lower()] / (1 if re.fullmatch("B(/s|ps)?", match[2]) else 8)
    raise ValueError("should be a rate such as 200Mbit or 25MB/s")


def parse_size(text: object) -> int:
    number, unit = _split(text)
    if (prefix := unit.lower().removesuffix("b")) in PREFIXES:
        return int(number * PREFIXES[prefix])
    raise ValueError("should be a size such as 64MiB")


def parse_seconds(text: object) -> float:
    number, unit = _split(text)
    if unit in ("", "s", "ms"):
        return number / 1000 if unit == "ms" else number
    raise ValueError("should be a time such as 40ms or 2.5s")


def format_rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    return f"{bits / 1e9:.3g} Gbit/s" if bits >= 999.5e6 else f"{bits / 1e6:.3g} Mbit/s"


def format_size(size: int) -> str:
    return f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB"


def _split(text: object) -> tuple[float, str]:
    """A unit that nothing accepts stands for text that is no quantity at all."""
    match = QUANTITY.fullmatch(str(text))
    return (float(match[1]), match[2]) if match else (0.0, "?")
