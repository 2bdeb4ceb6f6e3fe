"""Checks that are made of GEMMs and votes, but are no part of a training step."""
