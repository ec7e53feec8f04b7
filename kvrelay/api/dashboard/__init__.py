"""The dashboard at `/`, and the request history that a gateway keeps for it."""
