#!/bin/sh
# Prepares Qwen2.5-7B. Arguments go to `python -m eval.megatron.prepare`.
PYTHONPATH="$(dirname "$0")/../..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" \
    -m eval.megatron.prepare --model qwen2.5-7b "$@"
