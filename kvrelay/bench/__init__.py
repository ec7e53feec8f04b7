"""The code behind `kvrelay bench`, `kvrelay doctor`, `make demo` and the `python -m kvrelay.bench.*` commands."""
