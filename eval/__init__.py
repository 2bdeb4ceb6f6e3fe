"""The evaluation harness. It is not part of the wheel."""
