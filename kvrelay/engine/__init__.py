"""A worker's engine: the scheduler that plans each step, and the executor that runs it. Both roles use it."""
