"""The limit on the length of a prompt and its answer together."""

from typing import NamedTuple

from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import saved_slots
from kvrelay.errors import ContextLengthError


class LengthLimit(NamedTuple):
    positions: int
    """This is `--max-model-len`, or else the model's own limit."""
    pool_slots: int
    """The smallest pool has this many slots. A token takes one, unless it is in a compacted segment."""

    def tokens(self, is_compacted: bool = False) -> int:
        """Return the limit for tokenizing. A compacted prompt's slots are not known until it has been tokenized."""
        return self.positions if is_compacted else min(self.positions, self.pool_slots)

    def for_prompt(self, field: str, tokens: int, recipe: Recipe | None) -> int:
        """Return the limit in tokens for a prompt with this recipe. Refuse one that leaves the pool no free slot."""
        saved = saved_slots(recipe.segments) if recipe else 0
        if (slots := tokens - saved) >= self.pool_slots:
            problem = f"has {tokens} tokens, whose compacted KV cache takes the room of {slots}"
            limit = f"a worker's pool (--pool-tokens) holds {self.pool_slots} for a prompt and its answer together"
            raise ContextLengthError(f"{field}: {problem}, and {limit}", field)
        return min(self.positions, self.pool_slots + saved)
