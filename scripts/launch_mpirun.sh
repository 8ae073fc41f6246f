#!/usr/bin/env bash
# Trains under Open MPI or MPICH. HOSTS names each machine and its number of GPUs.
# Usage: HOSTS=node1:8,node2:8 scripts/launch_mpirun.sh --model gpt2-1.5b --train '/data/*.bin' --out /data/run
set -euo pipefail
: "${HOSTS:?name the machines and their GPUs, as in node1:8,node2:8}"
ranks=$(tr , '\n' <<<"$HOSTS" | awk -F: '{ sum += $2 ? $2 : 1 } END { print sum }')

# Unbound, because each rank also loads data and may run an optimizer on the host.
exec mpirun -n "$ranks" -host "$HOSTS" --bind-to none \
    env MASTER_ADDR="${HOSTS%%[:,]*}" TRAIN_GPT_JOB="$(</proc/sys/kernel/random/uuid)" \
    "${TRAIN_GPT:-./train_gpt}" "$@"
