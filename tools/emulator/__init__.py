"""Executes the compiled sm_90 kernels on a CPU. docs/emulator.md describes it."""
