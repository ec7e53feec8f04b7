"""`make demo`: start a split cluster, stream one answer from it, and stop."""

import shlex
import subprocess
import sys

from kvrelay.bench.server import SMALL_MODEL, running_server

QUESTION = "Why is the sky blue? Answer in three sentences."


def main() -> None:
    print(f"$ kvrelay serve {SMALL_MODEL} --prefill=1", flush=True)
    with running_server(SMALL_MODEL, ["--prefill=1"]) as server:
        for arguments in (
            ["generate", "--chat", QUESTION, "--route=remote", "--temperature=0", "--max-tokens=120"],
            ["status"],
        ):
            print(f"\n$ kvrelay {shlex.join(arguments)}", flush=True)
            subprocess.run([sys.executable, "-m", "kvrelay", *arguments, f"--address={server.address}"], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
