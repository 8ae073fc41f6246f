#!/usr/bin/env bash
# Trains under torchrun, with RANKS on each machine or else one for each GPU. For several machines, run it on each.
# Usage: NODES=2 NODE_RANK=0 MASTER_ADDR=node1 scripts/launch_torchrun.sh --model gpt2-1.5b --train '/data/*.bin'
set -euo pipefail
if ((${NODES:-1} == 1)); then
    meeting=(--standalone --local-addr localhost)
else
    meeting=(--nnodes "$NODES" --node-rank "${NODE_RANK:?count the machines from 0}"
        --master-addr "${MASTER_ADDR:?name the machine whose NODE_RANK is 0}" --master-port "${MASTER_PORT:-29500}")
fi
exec "${PYTHON:-python3}" -m torch.distributed.run "${meeting[@]}" --nproc-per-node "${RANKS:-gpu}" --no-python \
    -- "${TRAIN_GPT:-./train_gpt}" "$@"
