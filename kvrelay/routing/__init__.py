"""Where a request runs: pure functions over plain data."""
