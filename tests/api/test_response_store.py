"""Stored responses take bounded memory, which tenants share fairly."""

import pytest

from kvrelay.api.request import Message
from kvrelay.api.responses import store as store_module
from kvrelay.api.responses.store import ResponseStore, Turn
from kvrelay.errors import UnknownResponseError


def turn(previous=None, text="x" * 1000):
    return Turn(previous, [Message(role="user", content=text)])


TURN_BYTES = turn().size


def has(store, tenant, name):
    try:
        return bool(store.get(tenant, name))
    except UnknownResponseError:
        return False


async def test_a_conversation_is_stored_once_and_is_charged_until_its_last_response_goes():
    store, last = ResponseStore(), None
    for number in range(5000):
        last = turn(last, f"{number:1000}")
        store.add("red", str(number), b"", last)
    assert store.size == last.conversation_size == 5000 * TURN_BYTES
    for number in range(4999):
        store.delete("red", str(number))
    assert store.size == 5000 * TURN_BYTES
    assert [int(message.content) for message in store.get("red", "4999").turn.conversation()] == list(range(5000))
    store.delete("red", "4999")
    assert (store.size, store.count) == (0, 0)


async def test_a_turn_that_was_deleted_while_it_was_being_continued_is_charged_again():
    store, first = ResponseStore(), turn()
    store.add("red", "first", b"", first)
    store.delete("red", "first")
    for name in ("one branch", "another"):
        store.add("red", name, b"", turn(first))
    assert store.size == 3 * TURN_BYTES


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORED_BYTES", 10 * TURN_BYTES), ("MAX_STORED_RESPONSES", 10)])
async def test_a_tenant_may_fill_the_store_but_cannot_take_anothers_share(monkeypatch, limit, value):
    monkeypatch.setattr(store_module, limit, value)
    store = ResponseStore()
    for tenant, numbers in (("red", range(10)), ("blue", range(4)), ("red", range(10, 40))):
        for number in numbers:
            store.add(tenant, str(number), b"", turn())
    assert all(has(store, "blue", str(number)) for number in range(4))
    assert [number for number in range(40) if has(store, "red", str(number))] == list(range(34, 40))


async def test_one_long_conversation_cannot_outgrow_the_store(monkeypatch):
    monkeypatch.setattr(store_module, "MAX_STORED_BYTES", 10 * TURN_BYTES)
    store, last = ResponseStore(), None
    store.add("blue", "kept", b"", turn())
    for number in range(20):
        last = turn(last)
        store.add("red", str(number), b"", last)
        assert store.size <= 10 * TURN_BYTES
    assert has(store, "blue", "kept")
