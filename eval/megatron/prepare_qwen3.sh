#!/bin/sh
# Prepares Qwen3-8B. Arguments go to `python -m eval.megatron.prepare`.
PYTHONPATH="$(dirname "$0")/../..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" \
    -m eval.megatron.prepare --model qwen3-8b "$@"
