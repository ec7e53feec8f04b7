"""Rates, sizes and durations as people write them."""

import re

PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
MILLISECONDS = {"ms": 1, "": 1000, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([A-Za-z/]*)\s*")


def parse_rate(text: object) -> float:
    """Return bytes per second. The unit is required, because networks are rated in bits and all else in bytes."""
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
    if unit in MILLISECONDS:
        return number * MILLISECONDS[unit] / 1000
    raise ValueError("should be a time such as 40ms, 2.5s, 30m, 12h or 7d")


def format_rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    if bits >= 999.5e9:
        return f"{bits / 1e12:.3g} Tbit/s"
    return f"{bits / 1e9:.3g} Gbit/s" if bits >= 999.5e6 else f"{bits / 1e6:.3g} Mbit/s"


def format_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.4g} GiB"
    return f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB"


def format_bytes(size: float) -> str:
    """Format a size in powers of ten, as hardware vendors do. `format_size` uses powers of two."""
    prefix = next((prefix for prefix in "TGMk" if size >= 0.9995 * PREFIXES[prefix.lower()]), "")
    return f"{size / PREFIXES[prefix.lower()]:.3g} {prefix}B"


def format_seconds(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _split(text: object) -> tuple[float, str]:
    """Return the number and its unit. Text that is not a quantity gets the unit "?", which no parser accepts."""
    match = QUANTITY.fullmatch(str(text))
    return (float(match[1]), match[2]) if match else (0.0, "?")
