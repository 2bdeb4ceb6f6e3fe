"""Looks at checkpoints on the disk, whoever wrote them, and changes nothing."""
