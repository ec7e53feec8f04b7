"""Picks the back end: `tuned` if kvrelay's decoder implements the whole config, and otherwise `general`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay.kernels.interface import Kernels
from kvrelay.models.config import read_spec
from kvrelay.models.config_fields import NotTunedError
from kvrelay.models.decoder import Decoder
from kvrelay.models.families import FAMILIES
from kvrelay.models.general.config import GeneralSpec, read_general_spec
from kvrelay.models.hub import read_json
from kvrelay.models.limits import check_degree, check_tuned_options
from kvrelay.models.model import Model
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.reading import DEFAULT_READING, Reading
from kvrelay.models.spec import ModelSpec
from kvrelay.results import PoolForm

NEEDS_NO_CODE = "leave that flag out, since kvrelay implements this model_type itself"


def select_spec(folder: Path, trust_code: bool = False) -> ModelSpec | GeneralSpec:
    if trust_code and (raw_config := read_json(folder / "config.json")).get("auto_map"):
        has_family = str(raw_config.get("model_type")) in FAMILIES
        why = "--trust-remote-code runs the code that auto_map names"
        return read_general_spec(folder, trust_code, f"{why} ({NEEDS_NO_CODE})" if has_family else why)
    try:
        return read_spec(folder)
    except NotTunedError as error:
        return read_general_spec(folder, False, str(error))


def check_tp_degree(
    setting: str, degree: int, spec: ModelSpec | GeneralSpec, form: PoolForm, expert_parallel: bool = False
) -> None:
    if degree == 1:
        return
    if not isinstance(spec, ModelSpec):
        raise SetupError(f"{setting} is {degree}, but tensor parallelism needs the tuned back end, and {spec.why}")
    check_degree(setting, degree, spec, expert_parallel)
    if form != "kv":
        raise SetupError(f"{setting} is {degree}, and with pool_form {form} every rank would hold the whole pool")


def check_options(options: ModelOptions, spec: ModelSpec | GeneralSpec) -> None:
    """Refuse options that the model cannot have. This needs no weights, so it can run before workers start."""
    if isinstance(spec, ModelSpec):
        check_tuned_options(spec, options)
        return
    for setting, value in asdict(options).items():
        if value != getattr(DEFAULT_OPTIONS, setting):
            raise SetupError(f"{setting} {value} needs the tuned back end, and {spec.why}")


def load_model(
    folder: Path,
    kernels: Callable[[str | None], Kernels],
    options: ModelOptions = DEFAULT_OPTIONS,
    trust_code: bool = False,
    spec: ModelSpec | GeneralSpec | None = None,
    reading: Reading = DEFAULT_READING,
) -> Model:
    """Load the model. `kernels(name)` returns the named kernel set, and `kernels(None)` the configured one.

    `spec` is the folder's, if the caller has it already.
    """
    spec = spec or select_spec(folder, trust_code)
    check_options(options, spec)
    if isinstance(spec, ModelSpec):
        return Decoder(folder, kernels(None), options, spec=spec, reading=reading)

    from kvrelay.models.general.model import GeneralModel

    return GeneralModel(folder, spec, kernels("reference"))
