"""Makes the workers of a local cluster speculate."""

from tests.support.engines import fix_costs
from tests.support.scheduling import COSTS


def make_drafts_cheap(cluster):
    """A tiny model's steps take so little time that their measured prices are mostly noise."""
    for worker in cluster.workers.values():
        fix_costs(worker.engine, step_s=0.1, stream_s=1e-4, context_s=1e-9)
        for drafter in worker.engine.scheduler.speculator.drafters[1:]:
            drafter.set_costs(COSTS._replace(step_s=1e-3, token_s=1e-6, stream_s=1e-6))
