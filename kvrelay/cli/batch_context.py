"""The context that a batch runs on: the one that --context names, or one that --compact makes for the run."""

import json
import time
from hashlib import sha256
from typing import TYPE_CHECKING

from kvrelay.cli.batch_lines import LineDefaults
from kvrelay.cli.context import compaction_summary
from kvrelay.errors import KvrelayError, invalid
from kvrelay.progress import say, showing_progress

if TYPE_CHECKING:
    from kvrelay.client import Client, Prompt

TTL_S = 86_400
"""The context of a run that was killed expires after this time."""
EXTEND_EVERY_S = 3600
CALL_TIMEOUT_S = 30


class RunContext:
    """A compacted context of the text that the lines share. Closing it deletes it."""

    def __init__(self, client: "Client", defaults: LineDefaults, ratio: float | None) -> None:
        with showing_progress("tokens") as show:
            context = client.create_context(_shared(defaults), ttl_seconds=TTL_S, compact=ratio, on_progress=show)
        say(compaction_summary(context))
        self.id = context.id
        self._client = client
        self._extended_at = time.monotonic()

    def keep_alive(self) -> None:
        if time.monotonic() - self._extended_at > EXTEND_EVERY_S:
            self._client.extend_context(self.id, TTL_S, timeout=CALL_TIMEOUT_S)
            self._extended_at = time.monotonic()

    def close(self) -> None:
        try:
            self._client.delete_context(self.id, timeout=CALL_TIMEOUT_S)
        except KvrelayError as error:
            say(f"The run's context {self.id} was not deleted, and expires within a day: {error}")


def check_shared_text(defaults: LineDefaults) -> None:
    if not (defaults.prefix.strip() or defaults.system):
        raise invalid("--compact", "has nothing to compact; give the text that the lines share as --prefix or --system")


def context_hash(client: "Client", defaults: LineDefaults, ratio: float | None) -> str:
    """Return what the answers depend on besides the lines' bodies, so that a run resumes only on the same context."""
    if defaults.shared_is_context:
        return sha256(json.dumps([_shared(defaults), ratio]).encode()).hexdigest()
    if (reference := defaults.options.get("context")) is None:
        return ""
    context = client.get_context(reference, timeout=CALL_TIMEOUT_S)
    if ratio is not None and ratio != context.compact:
        made = f"with --compact {context.compact:g}" if context.compact else "exact"
        advice = f"leave --compact out, or make another with `kvrelay context create FILE --compact {ratio:g}`"
        raise invalid("--compact", f"cannot change {reference}, which was made {made}; {advice}")
    # An id's first version has only one content, and the results of earlier releases were hashed without it.
    if reference == context.id and context.version == 1:
        return ""
    return f"{context.kind} {context.sha256} {context.compact}"


def _shared(defaults: LineDefaults) -> "Prompt":
    """A context cannot end inside a message, so in a chat the prefix joins the system message."""
    if not (defaults.chat or defaults.system):
        return defaults.prefix
    return [{"role": "system", "content": "\n\n".join(filter(None, (defaults.system, defaults.prefix)))}]
