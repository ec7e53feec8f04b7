"""The decode role: reserve blocks, restore their state, then decode."""
