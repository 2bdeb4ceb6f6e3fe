"""Describes the data that the layers pass to each other, and the constants that they share."""
