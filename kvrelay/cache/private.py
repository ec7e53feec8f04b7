"""File modes that hide the state folder, which holds users' tokens and KV cache, from the machine's other users."""

import contextlib
import os
from pathlib import Path

FOLDER_MODE, FILE_MODE = 0o700, 0o600
STATE_ENTRIES = (
    "adapters",
    "cache",
    "contexts.sqlite",
    "contexts.sqlite-journal",
    "digests",
    "holders",
    "updates",
    "weights",
)


def make_private_folder(folder: Path) -> None:
    """Create the folder and its missing parents for the owner alone. `Path.mkdir` would leave the parents open."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(FOLDER_MODE, exist_ok=True)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates the file for its owner alone."""
    return os.open(path, flags, FILE_MODE)


def restrict(path: Path) -> None:
    """Remove all permissions of the group and of others. A path that is missing or is another user's is left alone."""
    with contextlib.suppress(OSError):
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)


def restrict_state_folder(state: Path) -> None:
    """Close an existing state folder to other users.

    A folder that also holds other files, such as /tmp or ~, keeps its mode. Only kvrelay's entries change.
    """
    for name in STATE_ENTRIES:
        restrict(state / name)
    with contextlib.suppress(OSError):
        if state.name == "kvrelay" or all(path.name in (*STATE_ENTRIES, "lost+found") for path in state.iterdir()):
            restrict(state)
