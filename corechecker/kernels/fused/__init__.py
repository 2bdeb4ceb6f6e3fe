"""The fused product for Hopper, in Gluon: its checksums come from the operands in shared memory.

A block has three parts, which meet at a ring of stages, each one K-step of A and of B:

- the loader, one warp, takes tiles from the queue and fills the ring;
- the multiplier, four warps for each 64 rows, stores ``C`` and sums ``u·C·w`` for each quarter;
- the encoder, two warps, forms ``u·A`` and ``B·w``. The tiles of a tile-row take turns at A's
  steps, and those of a tile-column at B's.

The replay kernel compares the two sides (../quarters.py). It must give the same bits as this one.
"""
