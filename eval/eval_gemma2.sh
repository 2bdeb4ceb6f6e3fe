#!/bin/sh
# Evaluates Gemma-2-2B. Arguments go to `python -m eval`, and override the ones here.
here=$(dirname "$0")
PYTHONPATH="$here/..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m eval \
    --model gemma2-2b --scale full "$@"
