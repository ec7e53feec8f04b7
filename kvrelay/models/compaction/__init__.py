"""KV cache compaction by attention matching (arXiv 2602.16284), with KVzip's reference queries (arXiv 2505.23416)."""
