"""A discrete-event simulator of a cluster. It runs the server's own router and scheduler on a simulated clock."""
