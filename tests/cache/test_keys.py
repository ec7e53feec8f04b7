from kvrelay.cache.keys import BLOCK_TOKENS, CacheNamespace, TokenChain

TOKENS = list(range(3 * BLOCK_TOKENS))


def keys(tokens=TOKENS, model="model", tenant="tenant"):
    return CacheNamespace(model, tenant).block_keys(tokens)


def test_a_changed_token_changes_its_block_and_all_later_ones():
    changed = [*TOKENS[:BLOCK_TOKENS], 999, *TOKENS[BLOCK_TOKENS + 1 :]]
    assert [a == b for a, b in zip(keys(), keys(changed), strict=True)] == [True, False, False]


def test_models_and_tenants_share_no_keys():
    assert len({*keys(), *keys(model="other"), *keys(tenant="other")}) == 9


def test_keys_made_as_the_tokens_grow_are_the_same():
    chain = TokenChain(CacheNamespace("model", "tenant"), TOKENS[: BLOCK_TOKENS + 3])
    chain.extend(TOKENS[BLOCK_TOKENS + 3 :])
    assert chain.keys == keys()
