"""Whether splitting and caching would pay, from a model's config and the prices of some hardware."""
