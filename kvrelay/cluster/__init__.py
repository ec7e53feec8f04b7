"""Ray actors, membership, and a request's life from admission to its last token."""
