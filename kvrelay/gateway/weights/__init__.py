"""Live weight updates: `shelf` and `keeper` are a worker's side, and `versions` and `update` a gateway's."""
