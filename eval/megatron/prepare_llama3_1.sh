#!/bin/sh
# Prepares Llama-3.1-8B. Arguments go to `python -m eval.megatron.prepare`.
PYTHONPATH="$(dirname "$0")/../..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" \
    -m eval.megatron.prepare --model llama3.1-8b "$@"
