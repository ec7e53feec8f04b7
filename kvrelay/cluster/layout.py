"""Chooses the workers of a server whose settings do not count them."""

import ray

from kvrelay.settings import Settings


def with_default_workers(settings: Settings) -> Settings:
    """Return the settings for this Ray cluster: with one colocated worker if the cluster has a single GPU.

    Two workers on one GPU would hold two copies of the weights, and take turns instead of running side by side.
    """
    is_stated = settings.by_role or settings.model_fields_set & {"prefill", "decode"}
    if is_stated or settings.device == "cpu" or ray.cluster_resources().get("GPU") != 1:
        return settings
    if not settings.ray_address:
        import torch

        if not torch.backends.cuda.is_built():  # Ray also counts GPUs that this torch cannot use, such as Apple's.
            return settings
    return settings.model_copy(update={"prefill": 0})
