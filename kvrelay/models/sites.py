"""Says where a LoRA adapter's modules go in the tuned decoder's fused and sharded layers. This needs no weights."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay.models.families import FAMILIES
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup


@dataclass(frozen=True, eq=False)
class LoraSite:
    """One module's place on one rank. Its update is `LowRank(a[:, inputs], b[outputs], first_output)`."""

    site: int
    """The `LinearSpec.site` of the fused layer that the module is part of."""
    shape: tuple[int, int]
    """The whole module's outputs and inputs."""
    outputs: slice | Tensor
    first_output: int
    inputs: slice
    transposed: bool
    """Whether the checkpoint stores the weight as [inputs, outputs], which peft calls `fan_in_fan_out`."""


def lora_sites(
    spec: ModelSpec, options: ModelOptions = DEFAULT_OPTIONS, ranks: TensorParallelGroup | None = None
) -> dict[str, LoraSite]:
    """Return the site of each module that an adapter can change, by its `module_name`."""
    layouts = FAMILIES[spec.family].layouts(spec, options, ranks or TensorParallelGroup())
    projections = [projection for layout, context in layouts for projection in layout.lora_projections(context)]
    sites = {}
    for number, projection in enumerate(projections):
        first_output = 0
        for module in projection.modules:
            sites[module.name] = LoraSite(
                site=number,
                shape=(module.outputs, module.inputs),
                outputs=module.kept_outputs,
                first_output=first_output,
                inputs=module.kept_inputs or slice(None),
                transposed=module.transposed,
            )
            first_output += module.kept_count
    return sites


def module_name(spec: ModelSpec, full_name: str) -> str:
    """Return a module's name without the prefix that transformers gives it, such as `model.`."""
    return full_name.removeprefix(next(filter(full_name.startswith, FAMILIES[spec.family].prefixes), ""))
