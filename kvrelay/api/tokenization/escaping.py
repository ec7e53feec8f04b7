"""Hides control tokens in a caller's text while a chat template renders it."""

from collections.abc import Iterable, Sequence
from typing import Any

ESCAPE_CHARACTERS = "^~`@$\ufdd0"
"""The first of these that no template contains starts each escape. JSON and `repr` leave all but the last as is."""
CODES = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
MORE_CODES_FROM = 0x4E00


class Escaper:
    """Hides each character that could start a control token, so none forms where a template cuts or joins text."""

    def __init__(self, spellings: Iterable[str] = (), answer_tags: Sequence[str] = (), source: str = "") -> None:
        """`answer_tags` keep their meaning in an assistant's content. With no `spellings`, nothing is hidden."""
        self._answer_tags = answer_tags
        openers = list(dict.fromkeys(spelling[0] for spelling in spellings))
        unused = (character for character in ESCAPE_CHARACTERS if character not in source and character not in openers)
        escape = next(unused, ESCAPE_CHARACTERS[-1])
        more_codes = map(chr, range(MORE_CODES_FROM, MORE_CODES_FROM + 2 * len(openers)))
        codes = (code for code in (*CODES, *more_codes) if code not in openers)
        hidden = dict.fromkeys([escape, *openers]) if openers else ()
        self._escapes = [(character, escape + code) for character, code in zip(hidden, codes, strict=False)]

    def text(self, text: str) -> str:
        for character, escape in self._escapes:
            text = text.replace(character, escape)
        return text

    def answer(self, content: str) -> str:
        escaped = self.text(content)
        for tag in self._answer_tags:
            if tag in content:
                escaped = escaped.replace(self.text(tag), tag)
        return escaped

    def data(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if not self._escapes:
            return value
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def undo(self, text: str) -> str:
        for character, escape in reversed(self._escapes):
            text = text.replace(escape, character)
        return text


NO_ESCAPES = Escaper()
