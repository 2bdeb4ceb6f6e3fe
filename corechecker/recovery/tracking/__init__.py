"""Follows the checkers of this process, for what their verdicts mean to its checkpoints."""
