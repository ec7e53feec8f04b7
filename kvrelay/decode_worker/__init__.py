"""The decode worker's side of a hand-off."""
