"""Runs and compiles the kernels without a GPU, for the tests, the evaluation and the scripts."""
