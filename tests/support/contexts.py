"""Puts contexts into a store without a server."""

from kvrelay.gateway.contexts.content import Version
from kvrelay.gateway.contexts.rows import new_id
from kvrelay.gateway.contexts.store import Write


def add_context(store, owner, content, holders, quota=10**7):
    return store.add(Write(owner, Version(new_id(), 0, content), quota, "tokens"), "", 100, holders)
