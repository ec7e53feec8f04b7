"""Tensor parallelism. The leader (rank 0) schedules and owns the block tables, and its followers run its commands."""
