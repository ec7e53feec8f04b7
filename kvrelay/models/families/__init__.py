"""The families of the tuned back end. To add one, subclass `Family` in a file of its own, and list it here."""

from kvrelay.models.families.brumby import Brumby
from kvrelay.models.families.deepseek import DeepSeekV2, DeepSeekV3
from kvrelay.models.families.family import Family
from kvrelay.models.families.gemma3 import Gemma3
from kvrelay.models.families.gpt2 import Gpt2
from kvrelay.models.families.gpt_neox import GptNeoX
from kvrelay.models.families.gpt_oss import GptOss
from kvrelay.models.families.llama import Llama, Mistral, Qwen2, Qwen3
from kvrelay.models.families.mixtral import Mixtral
from kvrelay.models.families.qwen3_5 import Qwen35, Qwen35MoE
from kvrelay.models.families.qwen3_moe import Qwen3MoE
from kvrelay.models.families.qwen3_next import Qwen3Next

_LISTED = (
    Llama(),
    Mistral(),
    Qwen2(),
    Qwen3(),
    Gpt2(),
    GptNeoX(),
    Gemma3(),
    Mixtral(),
    Qwen3MoE(),
    GptOss(),
    DeepSeekV2(),
    DeepSeekV3(),
    Qwen3Next(),
    Qwen35(),
    Qwen35MoE(),
    Brumby(),
)
FAMILIES: dict[str, Family] = {model_type: family for family in _LISTED for model_type in family.model_types}
