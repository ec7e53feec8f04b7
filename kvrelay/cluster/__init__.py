"""The only package that uses Ray. It starts Ray, places the workers' actors, and restarts those that fail."""
