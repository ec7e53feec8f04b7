"""The scripts behind docs/performance.md. They are not part of the wheel."""
