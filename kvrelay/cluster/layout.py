"""Chooses the workers of a server whose settings do not count them."""

import ray

from kvrelay.settings import Settings

ASK_FOR_A_PREFILL_WORKER = {"prefill", "decode", "prefill_tp", "require_transport", "link_limit"}


def with_default_workers(settings: Settings) -> Settings:
    """Return the settings with one colocated worker, if the Ray cluster is private and has a single GPU.

    Two workers on one GPU would hold two copies of the weights, and take turns instead of running side by side.
    A cluster that was joined may have more GPUs once all of its nodes are up.
    """
    is_stated = settings.ray_address or settings.model_fields_set & ASK_FOR_A_PREFILL_WORKER
    if is_stated or settings.device == "cpu" or ray.cluster_resources().get("GPU") != 1:
        return settings

    import torch

    # Ray also counts GPUs that this torch cannot use, such as Apple's.
    return settings.model_copy(update={"prefill": 0}) if torch.backends.cuda.is_built() else settings
