"""A worker of several processes. The leader does all the bookkeeping, and its followers compute what they are told."""
