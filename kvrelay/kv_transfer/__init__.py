"""Gets a sequence its missing state, from a peer or a lower tier, while the processor recomputes some."""
