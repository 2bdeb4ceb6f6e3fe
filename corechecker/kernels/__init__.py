"""The kernels. launch/gemm.py starts fused and replay, or else encode, expect, product and replay.

Three rules hold throughout. A block waits only for work that a running block has taken, because not
all are resident while NCCL runs. A block branches only on values that all its threads share: atomic
results, reductions, and data that no longer changes. Offsets are 64-bit.
"""
