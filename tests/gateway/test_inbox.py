import asyncio

from kvrelay.gateway.inbox import Inbox
from kvrelay.protocol.job import Failed, Sampled, Token


async def test_tokens_that_arrive_while_the_reader_waits_for_its_turn_are_taken_together():
    inbox, turns = Inbox(), []
    inbox.throttle = turns.append
    reading = asyncio.create_task(inbox.get())
    await asyncio.sleep(0)
    for event in (*(Token("job", Sampled(token)) for token in (1, 2, 3)), Failed("job", "why")):
        inbox.put("worker", event)
    await asyncio.sleep(0)
    assert len(turns) == 1 and not reading.done()
    turns[0].set_result(None)
    assert await reading == ("worker", Token("job", Sampled(1)))
    assert inbox.take_tokens("another worker") == []
    assert [token.sampled for token in inbox.take_tokens("worker")] == [Sampled(2), Sampled(3)]
    assert await inbox.get() == ("worker", Failed("job", "why"))
