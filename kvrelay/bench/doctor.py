"""`kvrelay doctor` without a cluster. It starts two local workers, and runs a cluster's checks on them."""

import tempfile
from pathlib import Path

from kvrelay.bench.hosts import two_hosts
from kvrelay.bench.pair import two_workers
from kvrelay.errors import KvrelayError
from kvrelay.gateway.diagnosis import diagnose
from kvrelay.models.hub import locate
from kvrelay.results import Check


async def diagnose_this_machine(model: str | None) -> list[Check]:
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as scratch:
        try:
            folder = locate(model) if model else save_tiny_model(Path(scratch))
            async with two_workers(two_hosts(), {"model": str(folder)}, one_host=True) as gateway:
                return [check async for check in diagnose(gateway)]
        except KvrelayError as error:
            return [Check(subject="this machine", topic="start-up", level="failure", finding=str(error))]


def save_tiny_model(folder: Path) -> Path:
    import transformers

    transformers.logging.disable_progress_bar()
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
