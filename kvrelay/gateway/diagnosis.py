"""The gateway's side of `kvrelay doctor`: it runs each worker's checks, and tries a hand-off over each link."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator
from functools import partial

from msgspec.structs import replace

from kvrelay.errors import KvrelayError
from kvrelay.gateway.attempt import Interrupted
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job, Sampling
from kvrelay.results import Check
from kvrelay.transport.rdma import is_rdma
from kvrelay.transport.wire import MAPPED_TRANSPORTS
from kvrelay.units import format_rate

TIMEOUT_S = 60.0
PROMPT_TOKENS = 40
TCP_ADVICE = "TCP is the slowest transport; see both workers' UCX and RDMA lines"
UNMAPPED_ADVICE = (
    "On one host a copy from pool to pool is faster. --transport tcp, --require-transport and --link-limit turn it "
    "off, and on a GPU it needs the triton kernels"
)


async def diagnose(gateway: Gateway) -> AsyncGenerator[Check, None]:
    for problem in gateway.registry.missing():
        yield Check(subject="cluster", topic="readiness", level="failure", finding=problem)
    workers = [worker for worker in gateway.workers.values() if worker.healthy]
    for worker in workers:
        try:
            for check in (await worker.call(messages.RunChecks, TIMEOUT_S)).checks:
                yield check
        except KvrelayError as error:
            yield Check(subject=worker.id, topic="worker", level="failure", finding=str(error))
    serving = gateway.registry.available
    sources = [worker for worker in serving if worker.role == "prefill"] or serving[:1]
    receivers = [worker for worker in serving if worker not in sources]
    for source, receiver in itertools.product(sources, receivers):
        yield await _check_hand_off(gateway, source, receiver)


async def _check_hand_off(gateway: Gateway, source: WorkerClient, receiver: WorkerClient) -> Check:
    check = partial(Check, subject=f"{source.id} to {receiver.id}", topic="hand-off")
    # The job has a tenant of its own, so that no worker has its prompt cached.
    name = f"doctor-{secrets.token_hex(8)}"
    prompt = [0] * min(PROMPT_TOKENS, receiver.info.blocks)
    job = Job(name, prompt, Sampling(max_tokens=2), tenant=name, restore_method="kv")
    with gateway.versions.pinned() as version:
        attempt = gateway.router.place_hand_off(replace(job, version=version), source, receiver)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await attempt.run(lambda _: True)
        except (KvrelayError, Interrupted, TimeoutError) as error:
            return check(level="failure", finding=str(error) or f"no answer in {TIMEOUT_S:g} s")
        finally:
            attempt.close()
    transport = attempt.stats.handed_off.transport
    if attempt.stats.problem or not transport:
        return check(level="failure", finding=f"no KV cache arrived: {attempt.stats.problem}")
    rate = format_rate(1 / receiver.link_costs[source.id].byte_s)
    finding = f"works over {transport} at {rate}; RDMA is {'in use' if is_rdma(transport) else 'not in use'}"
    on_one_host = source.info.peer.host == receiver.info.peer.host
    if is_rdma(transport) or transport in MAPPED_TRANSPORTS:
        return check(level="ok", finding=finding)
    status = await receiver.query(messages.GetStatus, TIMEOUT_S)
    reasons = [link.fallback for link in (status.links if status else ()) if link.source == source.id]
    advice = next(filter(None, reasons), UNMAPPED_ADVICE if on_one_host else TCP_ADVICE)
    return check(level="warning", finding=finding, advice=advice)
