#!/bin/sh
# Evaluates Llama-3.2-1B. Arguments go to `python -m eval`, and override the ones here.
here=$(dirname "$0")
PYTHONPATH="$here/..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m eval \
    --model llama3.2-1b --scale full "$@"
