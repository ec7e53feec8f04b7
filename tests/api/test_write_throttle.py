import asyncio
from itertools import pairwise

from kvrelay.api.write_throttle import GrpcWriteThrottle


async def test_streams_pass_in_order_and_slower_than_grpc_reads_its_events_even_if_some_leave():
    write_throttle, turn, passed = GrpcWriteThrottle(), 0, {}

    async def stream(number):
        await write_throttle.enter()
        passed[number] = turn

    streams = [asyncio.create_task(stream(number)) for number in range(50)]
    await asyncio.sleep(0)
    for leaver in streams[::5]:
        leaver.cancel()
    while not all(task.done() for task in streams):
        turn += 1
        await asyncio.sleep(0)
    assert list(passed) == [number for number in range(50) if number % 5]
    assert {later - earlier for earlier, later in pairwise(passed.values())} == {2}
