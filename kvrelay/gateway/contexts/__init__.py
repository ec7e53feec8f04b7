"""Named contexts: their tokens in SQLite, and the purges of KV cache that follow a deletion."""
