#!/bin/sh
# Evaluates Qwen3-8B at TP=2, PP=2. Arguments go to `python -m eval.megatron`, and override these.
here=$(dirname "$0")
PYTHONPATH="$here/../..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m eval.megatron \
    --model qwen3-8b --scale full --tp 2 --pp 2 "$@"
