"""The HTTP server: its routes, connections and bodies."""
