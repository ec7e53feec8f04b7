"""Runs one command of an example against the tests' server: `python -m tests.docs.dispatch PROGRAM ARGUMENT...`.

The examples rely on the default gRPC port, where the developer may have a server of their own.
This module therefore redirects that port to the address in EXAMPLES_ADDRESS.
"""

import os
import runpy
import sys

import grpc

from kvrelay.connecting import DEFAULT_ADDRESS

# The tests' own environment and server stand in for what these commands set up.
ALREADY_DONE = (["make"], ["pip"], ["kvrelay", "serve"])
# These flags are added to make a measurement short. The tests' model has few tokens, too.
SHORTENED = {
    ("kvrelay", "bench", "serve"): ["--vocabulary=256", "--rounds=1", "--output-tokens=4", "--prompt-tokens=32"],
    ("kvrelay", "bench", "transfer"): ["--sizes=1MiB"],
}


def redirect_default_address():
    address = os.environ["EXAMPLES_ADDRESS"]
    for module in (grpc, grpc.aio):

        def redirected(target, *arguments, connect=module.insecure_channel, **options):
            assert target in (DEFAULT_ADDRESS, address), f"an example connects to {target}"
            return connect(address, *arguments, **options)

        module.insecure_channel = redirected


def main(command):
    if any(command[: len(start)] == start for start in ALREADY_DONE):
        return
    program, *arguments = command
    if program == "kvrelay":
        redirect_default_address()
        sys.argv = command + SHORTENED.get(tuple(command[:3]), [])
        runpy.run_module("kvrelay", run_name="__main__")
    elif program == "python":
        redirect_default_address()
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        # curl exits with 0 after an HTTP error, unless it is told otherwise.
        os.execvp(program, [*command, "--fail-with-body"] if program == "curl" else command)


if __name__ == "__main__":
    main(sys.argv[1:])
