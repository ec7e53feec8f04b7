"""Links that carry pages between workers, over UCX or TCP."""
