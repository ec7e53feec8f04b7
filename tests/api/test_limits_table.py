"""The table in docs/limits.md says what the code enforces."""

import pkgutil
import re
from pathlib import Path

import pytest

from kvrelay.settings import Settings

ROOT = Path(__file__).parents[2]
ROWS = re.findall(
    r"^\|[^|]+\| ([^|]+) \|[^|]+\| `([\w.\[\]]+)` \|$", (ROOT / "docs/limits.md").read_text(), re.MULTILINE
)
UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def enforced(name):
    """Return a constant, a setting's default, or a field's upper bound. `[]` means the bound on a field's items."""
    owner_name, _, member = name.rpartition(".")
    owner = pkgutil.resolve_name(f"kvrelay.{owner_name}")
    if member.isupper():
        return getattr(owner, member)
    if owner is Settings:
        return Settings.model_fields[member].default
    schema = owner.model_json_schema()["properties"][member.removesuffix("[]")]
    schema = schema["items"] if member.endswith("[]") else schema.get("anyOf", [schema])[0]
    [bound] = (schema[key] for key in ("maxItems", "maxLength", "maximum") if key in schema)
    return bound


@pytest.mark.parametrize(("value", "name"), ROWS)
def test_a_stated_limit_is_the_enforced_one(value, name):
    number, _, unit = value.partition(" ")
    assert int(number.replace(",", "")) * UNITS[unit] == enforced(name)


def test_every_maximum_of_the_api_is_stated():
    defined = {
        f"{'.'.join(file.relative_to(ROOT / 'kvrelay').with_suffix('').parts)}.{constant}"
        for file in (ROOT / "kvrelay/api").rglob("*.py")
        for constant in re.findall(r"^(MAX_\w+) =", file.read_text(), re.MULTILINE)
    }
    assert defined and defined <= {name for _, name in ROWS}
