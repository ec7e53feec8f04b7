"""The KV cache: which sequence holds which block, the tensors behind the blocks, and the host and disk tiers."""
