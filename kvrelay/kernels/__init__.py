"""The few operations that a decoder needs, behind one interface."""
