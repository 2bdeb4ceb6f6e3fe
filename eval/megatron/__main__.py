"""``python -m eval.megatron``."""

import multiprocessing
import sys

from eval.megatron.command import WORKER, main

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([WORKER])  # once, and not on each CPU rank
    sys.exit(main(sys.argv[1:]))
