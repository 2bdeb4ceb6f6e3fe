"""Keeps the jobs apart that run at once on one node, and were given one run folder."""

import errno
import hashlib
import itertools
import os
import socket
from pathlib import Path


def claim(run_dir: Path, node: object) -> tuple[Path, socket.socket]:
    """That folder or, if it is in use, one inside it. It is ours until the socket is closed.

    The lock is a name in Linux's abstract namespace. Unlike a file's, it is the node's own, needs
    nothing of the file system, and outlasts a script that clears its folder.
    """
    lock, folder = socket.socket(socket.AF_UNIX), run_dir
    for number in itertools.count(2):
        name = hashlib.sha256(os.fsencode(f"{node} {os.path.realpath(folder)}")).hexdigest()
        try:
            lock.bind(f"\0corechecker-{name}")
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        folder = run_dir / f"job-{number}"
    return folder, lock
