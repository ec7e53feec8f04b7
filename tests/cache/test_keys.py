import pytest

from kvrelay.cache.keys import BLOCK_TOKENS, CacheNamespace, TokenChain

TOKENS = list(range(3 * BLOCK_TOKENS))


def keys(tokens=TOKENS, model="model", tenant="tenant", **salted):
    return CacheNamespace(model, tenant, **salted).block_keys(tokens)


def test_a_changed_token_changes_its_block_and_all_later_ones():
    changed = [*TOKENS[:BLOCK_TOKENS], 999, *TOKENS[BLOCK_TOKENS + 1 :]]
    assert [a == b for a, b in zip(keys(), keys(changed), strict=True)] == [True, False, False]


def test_models_and_tenants_share_no_keys():
    assert len({*keys(), *keys(model="other"), *keys(tenant="other")}) == 9


@pytest.mark.parametrize("first_block", [0, 1, 2])
def test_a_salt_changes_its_first_block_and_all_later_ones(first_block):
    chains = [keys(), *(keys(salt=salt, first_salted_block=first_block) for salt in "ab")]
    assert [len(set(block)) for block in zip(*chains, strict=True)] == [1] * first_block + [3] * (3 - first_block)


@pytest.mark.parametrize("salted", [{}, {"salt": "a", "first_salted_block": 1}])
def test_keys_made_as_the_tokens_grow_are_the_same(salted):
    chain = TokenChain(CacheNamespace("model", "tenant", **salted), TOKENS[: BLOCK_TOKENS + 3])
    for token in TOKENS[BLOCK_TOKENS + 3 : 2 * BLOCK_TOKENS]:
        chain.append(token)
    chain.extend(TOKENS[2 * BLOCK_TOKENS :])
    assert chain.keys == keys(**salted)
