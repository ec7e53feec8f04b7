"""The state and the results of the batched sampler, which every kernel set implements in the same way.

A token depends on the seed, the choice, the position, the logits and the tokens so far, and on nothing else. There is
no random generator whose state would have to follow a sequence from worker to worker. For each row of logits:

1. A token's score is its logit after the repetition penalty, the presence and frequency penalties, and the bias.
2. With a temperature of 0, the first token with the highest score wins. Otherwise its weight is
   `exp((score - highest score) / temperature)`.
3. Top-k keeps the tokens that have fewer than k higher scores. Of those, top-p keeps the highest, and any for which
   the higher scores hold less than p of the kept weight. Min-p keeps the weights of at least `min_p`. Equal scores stay
   or go together.
4. The kept token with the highest `weight / noise` wins. That is the Gumbel-max draw from the softmax. Unlike a look-up
   in a cumulative sum, it seldom changes when logits differ in their last bits.

Raw logprobs are the log-softmax of the logits. Processed logprobs are those of the kept tokens' weights, and -inf for
any other token. With a temperature of 0, they are the log-softmax of the scores, as in vLLM.

The noise is exponentially distributed, and comes from a hash. With 32-bit unsigned arithmetic:

    mix(x):  x ^= x >> 16;  x *= MIX_FIRST;  x ^= x >> 15;  x *= MIX_SECOND;  x ^= x >> 16
    bits   = mix(mix(token + mix(key[0] + position)) ^ mix(key[1] ^ position))
    noise  = -log(1 - min((bits + 0.5) / 2**32, 1 - 2**-24))
"""

from enum import IntEnum
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B
"""These are the multipliers of lowbias32, a public-domain hash that Chris Wellons found."""
MAX_TOP_LOGPROBS = 20


class LogprobsMode(IntEnum):
    NONE = 0
    RAW = 1
    PROCESSED = 2


SETTINGS = np.dtype(
    [
        ("key", np.uint32, 2),
        ("temperature", np.float32),
        ("top_k", np.int32),  # 0 keeps every token. Any other value is below the size of the vocabulary.
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("has_penalty", np.int32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("has_bias", np.int32),
        ("logprobs_mode", np.int32),
        ("top_logprobs", np.int32),  # This is at most the size of the vocabulary.
    ]
)
"""The layout of a row of `SamplingState.settings`."""

RESULT = np.dtype(
    [
        ("token", np.int32),
        ("is_valid", np.int32),  # 0 means that a score is NaN or the highest is infinite. The token is then 0.
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)
"""The layout of a row of results. Logprobs are written only if asked for.

The top tokens are in descending order, and the lower token id goes first in a tie.
"""
RESULT_WORDS = RESULT.itemsize // 4


def noise_key(seed: int, choice: int) -> tuple[int, int]:
    digest = sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")


class SamplingState:
    """What the sampler keeps on the device, with a row for each slot. A sequence has one slot while it runs."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.settings = torch.zeros(slots, SETTINGS.itemsize // 4, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        """The sampler writes each token here, so that the next step can start before the host has seen it."""
        self.counts: Tensor = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)
        """Each is twice a token's count in the answer, plus 1 if it is in the prompt. The sampler adds its tokens.

        A row is read and written only with `has_penalty`, so on a CPU the other rows take no memory.
        """
        self.biases: Tensor = torch.empty(slots, vocab_size, dtype=torch.float32, device=device)
        """A row is read only with `has_bias`."""
