"""The names of a model's config and tokenizer files. A weight update sends these so that they can be checked."""

CONFIG_FILES = ("generation_config.json", "config.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json", "added_tokens.json")
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
MODEL_FILES = (*CONFIG_FILES, *VOCABULARY_FILES, *TOKENIZER_SETTINGS_FILES, "chat_template.jinja")
