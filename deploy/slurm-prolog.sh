#!/bin/bash
# A Slurm prolog. It scans the GPUs that a job is about to get, and drains the node unless each one
# passes. docs/scan.md says how to install it.
set -uo pipefail

# Slurm gives a prolog no search path and no home. The settings file may change any of these.
PATH=/usr/local/bin:/usr/bin:/bin
CORECHECKER=corechecker
SCAN_SECONDS=0
TIMEOUT_SECONDS=180
LOG_DIR=/var/log/corechecker
TRITON_CACHE_DIR=/var/cache/corechecker

settings=${CORECHECKER_SETTINGS:-/etc/corechecker/prolog.conf}
if [[ -f $settings ]]; then
    # shellcheck source=/dev/null
    source "$settings"
fi
export PATH TRITON_CACHE_DIR CUDA_DEVICE_ORDER=PCI_BUS_ID # the order in which Slurm counts

[[ -n ${SLURM_JOB_GPUS:-} ]] || exit 0
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-$SLURM_JOB_GPUS}"

drain() {
    echo "corechecker: $1" >&2
    # This only gives the reason: Slurm drains the node for the exit status in any case.
    timeout 20 scontrol update "NodeName=${SLURMD_NODENAME:-$HOSTNAME}" State=DRAIN \
        "Reason=corechecker: $1"
    exit 1
}

mkdir -p "$LOG_DIR" "$TRITON_CACHE_DIR" || drain "could not check: a folder cannot be made"

# A process for each GPU: they run side by side, and one that has gone missing is not passed over.
stem=$LOG_DIR/scan-$(date -u +%Y%m%dT%H%M%SZ)-job${SLURM_JOB_ID:-none}
scans=()
for i in "${!gpus[@]}"; do
    CUDA_VISIBLE_DEVICES=${gpus[i]} timeout --kill-after=10 "$TIMEOUT_SECONDS" \
        "$CORECHECKER" scan --seconds "$SCAN_SECONDS" >"$stem-$i.log" 2>&1 &
    scans+=("$!")
done

reasons=
for i in "${!gpus[@]}"; do
    wait "${scans[i]}"
    status=$?
    log=$stem-$i.log
    case $status in
    0)
        rm -f "$log"
        continue
        ;;
    124) reason="Could not check: no verdict in $TIMEOUT_SECONDS seconds." ;;
    *) reason=$(tail -n 1 "$log" | tr -cd '[:print:]' | cut -c 1-200) ;;
    esac
    reasons+="${reasons:+; }GPU ${gpus[i]}: ${reason:-Could not check: status $status.} See $log"
done
[[ -z $reasons ]] || drain "$reasons"
