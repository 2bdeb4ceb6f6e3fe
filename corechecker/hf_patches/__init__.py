"""corechecker for Hugging Face's Trainer. No file of transformers is changed."""

from corechecker.hf_patches.callback import CoreCheckerCallback

__all__ = ["CoreCheckerCallback"]
