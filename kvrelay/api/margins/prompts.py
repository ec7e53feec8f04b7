"""Builds the prompts, as token ids, for one question on one document."""

from collections.abc import Sequence

from kvrelay.api.margins.segments import segment_ends
from kvrelay.api.request import Prompt, Question
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ContextLengthError

OPENING = "Read this document.\n\n"
NOTE = (
    "\n\nThe document pauses here. Question: {}\n\n"
    "In a sentence or two, what does the latest part of the document say about this question? If nothing, say so."
)
"""The question does not come last, because a small model would repeat it."""
JUDGING = "Question: {}\n\nNote: "
VERDICT = "\n\nDoes the note hold anything that helps to answer the question? Answer Yes or No."
NOTES = "\n\nThe document ends here. These notes were made while reading it:"
BULLET = "\n- "
ANSWER = "\n\nQuestion: {}\n\nWhat does the document say in answer to this question?"


class Prompts:
    """Each prompt is one user message if the model has a chat template, and otherwise text to continue."""

    def __init__(self, tokenizer: Tokenizer, question: Question, limit: int, answer_tokens: int) -> None:
        """Refuse at once a document for which any later prompt might exceed `limit`."""
        self._tokenizer = tokenizer
        self._question = question.question
        self.templated = tokenizer.has_chat_template
        self._head, self._tail = tokenizer.around_message()
        self._opening = self._head + tokenizer.encode_literally(OPENING)
        self.document = _checked(tokenizer, question.document, "document", limit)
        _checked(tokenizer, self._question, "question", limit)
        self.ends = segment_ends(self.document, question.segment_tokens, tokenizer.decode)
        self.yes, self.no = (tokenizer.encode_literally(word)[0] for word in ("Yes", "No"))
        self._for_note = self._closing(NOTE.format(self._question), "Note")

        notes = len(self.ends)
        each = question.note_tokens
        longest = max(
            len(self.for_note(notes - 1)) + each,
            len(self.for_verdict([])) + each + 1,
            len(self.for_answer([[]] * notes)) + notes * each + answer_tokens,
        )
        if longest > limit:
            raise ContextLengthError(
                f"document: has {len(self.document):,} tokens, and with the question, the answer and {notes} notes "
                f"of up to {each} it may take {longest:,}, where the limit is {limit:,}; shorten it, "
                "raise segment_tokens, or lower note_tokens or max_tokens",
                "document",
            )

    def parting(self, segment: int) -> int:
        """Return the position at which this segment's note prompt diverges from the document."""
        return len(self._opening) + self.ends[segment]

    def for_note(self, segment: int) -> list[int]:
        return self._opening + self.document[: self.ends[segment]] + self._for_note

    def for_verdict(self, note: Sequence[int]) -> list[int]:
        asked = self._head + self._tokenizer.encode_literally(JUDGING.format(self._question))
        return [*asked, *note, *self._closing(VERDICT, "Yes or No")]

    def for_answer(self, notes: Sequence[Sequence[int]]) -> list[int]:
        heading, bullet = map(self._tokenizer.encode_literally, (NOTES, BULLET))
        listed = [token for note in notes for token in (*bullet, *note)]
        closing = self._closing(ANSWER.format(self._question), "Answer")
        return self._opening + self.document + (heading if notes else []) + listed + closing

    def _closing(self, text: str, cue: str) -> list[int]:
        cued = text if self.templated else f"{text}\n\n{cue}:\n"
        return self._tokenizer.encode_literally(cued) + self._tail


def _checked(tokenizer: Tokenizer, text: str, field: str, limit: int) -> list[int]:
    tokenizer.check_length(text, field, limit, tokenizer.encode_literally)
    return tokenizer.encode(Prompt(field, tokenizer.encode_literally(text) if text.strip() else []), limit)
