#!/bin/bash
# Trains under `corechecker run`. If a node must leave, the job is requeued without that node, and
# resumes. docs/run.md explains it.
#
#     sbatch deploy/slurm-train.sbatch train.py --its --arguments
#
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# A requeued job keeps its id. All nodes must see this folder.
RUN_DIR=${RUN_DIR:-$PWD/run-$SLURM_JOB_ID}
MOST_REQUEUES=${MOST_REQUEUES:-3}
export LEAVING=$RUN_DIR/nodes-leaving-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
mkdir -p "$LEAVING" || exit

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Slurm signals every process. A shell that died of that would end the job before it has saved.
trap : TERM INT USR1 USR2
# srun gives one status for all nodes, so a node that must leave also says so by a file, and ends
# the others. --kill-on-bad-exit could kill it while it still scans its GPU.
# shellcheck disable=SC2016
on_each_node='trap : TERM INT USR1 USR2; "$@"; status=$?
if ((status == 75)); then
    touch "$LEAVING/$SLURMD_NODENAME"
    scancel --signal=TERM "$SLURM_JOB_ID.$SLURM_STEP_ID"
fi
exit $status'
srun --kill-on-bad-exit=0 bash -c "$on_each_node" node \
    corechecker run --run-dir "$RUN_DIR" -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node '{gpus}' \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" "$@"
status=$?

rmdir "$LEAVING" 2>/dev/null && exit "$status"
leaving=$(cd "$LEAVING" && printf '%s,' *)
if ((${SLURM_RESTART_COUNT:-0} >= MOST_REQUEUES)); then
    echo "corechecker: ${leaving%,} must leave, but the job was requeued $MOST_REQUEUES times." >&2
    exit 75
fi
before=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/.*ExcNodeList=\([^ (]*\).*/\1/p')
echo "corechecker: requeueing job $SLURM_JOB_ID without ${leaving%,}." >&2
# Only a pending job's exclusions can be changed, and a requeue sends this script SIGTERM.
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID" &&
    scontrol update "JobId=$SLURM_JOB_ID" "ExcNodeList=${before:+$before,}${leaving%,}" &&
    scontrol release "$SLURM_JOB_ID"
exit 75
