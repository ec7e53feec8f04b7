import asyncio
from collections import Counter
from itertools import pairwise

from kvrelay.api.write_throttle import BURST, WriteThrottle


async def test_streams_pass_in_order_and_slower_than_grpc_reads_its_events_even_if_some_leave():
    throttle, iteration, passed = WriteThrottle(), 0, {}

    async def stream(number):
        await throttle.wait_for_turn(str(number))
        passed[number] = iteration

    streams = [asyncio.create_task(stream(number)) for number in range(3 * BURST)]
    await asyncio.sleep(0)
    for leaver in streams[BURST::5]:
        leaver.cancel()
    while not all(task.done() for task in streams):
        iteration += 1
        await asyncio.sleep(0)
    assert list(passed) == [number for number, task in enumerate(streams) if not task.cancelled()]
    bursts = Counter(passed.values())
    assert max(bursts.values()) == BURST
    assert [later - earlier for earlier, later in pairwise(bursts)] == [2 * BURST] * 2


async def test_a_requests_choices_hold_one_place_in_the_queue():
    throttle, passed = WriteThrottle(), []

    async def stream(request):
        await throttle.wait_for_turn(request)
        passed.append(request)

    await asyncio.gather(*map(stream, ["wide"] * 128 + ["narrow"]))
    assert passed.index("narrow") == 1
