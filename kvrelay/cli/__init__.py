"""The `kvrelay` command and its subcommands. `app.py` registers them."""
