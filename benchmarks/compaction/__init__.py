"""Measures what compacting a context saves and loses, and whether margin notes make answers better."""
