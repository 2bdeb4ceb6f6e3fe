#!/bin/sh
# Evaluates Qwen3-1.7B. Arguments go to `python -m eval`, and override the ones here.
here=$(dirname "$0")
PYTHONPATH="$here/..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m eval \
    --model qwen3-1.7b --scale full "$@"
