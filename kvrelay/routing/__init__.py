"""The cost model, route choice and restore plans, as pure functions over plain data. Start at routes.py."""
