"""Asks a question about a long text, and stops reading once the model has made two notes that it finds relevant.

python docs/examples/margins.py FILE QUESTION [HOST:PORT]
"""

import sys
from pathlib import Path

import kvrelay

file, question, *address = sys.argv[1:]
kept = 0

with kvrelay.Client(*address) as client:
    for event in client.ask(Path(file).read_text("utf-8-sig"), question, max_tokens=80, temperature=0):
        if isinstance(event, kvrelay.Chunk):
            print(event.text, end="\n" if event.report else "", flush=True)
            continue
        words = event.text.split() if event.relevant else ["(nothing)"]
        print(f"[{event.tokens_read / event.document_tokens:.0%}]", *words)
        kept += event.relevant
        if kept == 2 and event.index + 1 < event.segment_count:
            print("That will do.")
            break
