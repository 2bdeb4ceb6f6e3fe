"""``python -m corechecker``."""

from corechecker.cli import main

main()
