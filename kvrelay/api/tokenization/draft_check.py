"""Checks, before any worker loads it, that a draft model can guess the served model's tokens."""

from pathlib import Path

from kvrelay.api.tokenization.encoding import TOKENIZER_FILES, load_tokenizer, ordinary_tokens
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ModelError
from kvrelay.models.select import select_spec
from kvrelay.models.spec import ModelSpec

VOCABULARY_TOLERANCE = 1024
"""Models with one tokenizer may differ by this many added or unused tokens."""
ADVICE = "both need one tokenizer"


def check_draft_model(folder: Path, served: Tokenizer) -> None:
    """Added tokens may differ, as between a base model and its fine-tune. A draft model may have no tokenizer."""
    draft_spec = select_spec(folder)
    for role, spec in (("served model", served.spec), ("draft model", draft_spec)):
        if not isinstance(spec, ModelSpec):
            raise ModelError(f"the {role} must run on the tuned back end, and {spec.why}")
    if isinstance(draft_spec, ModelSpec) and draft_spec.is_recurrent:
        raise ModelError("it has recurrent layers, whose state cannot be rolled back after a rejected draft")
    if abs(draft_spec.vocab_size - served.size) > VOCABULARY_TOLERANCE:
        raise ModelError(f"it has {draft_spec.vocab_size} tokens, and the served model {served.size}; {ADVICE}")
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return
    own, wanted = ordinary_tokens(load_tokenizer(folder, trust_code=False)), served.ordinary_tokens()
    if differing := [token for token in own.keys() & wanted.keys() if own[token] != wanted[token]]:
        token = min(differing)
        raise ModelError(f"its token {token} is {own[token]!r}, and the served model's is {wanted[token]!r}; {ADVICE}")
