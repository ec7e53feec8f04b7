"""The KV connector, which does all I/O of KV cache: sending to peers, fetching from them, and the tiers."""
