#!/usr/bin/env bash
# Trains on this machine's GPUs: RANKS of them, or else all that may be used.
# Usage: scripts/launch_local.sh --model gpt2-124m --train 'fineweb/train_*.bin' --out run
set -euo pipefail
count_gpus() {
    if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l
    elif command -v nvidia-smi >/dev/null; then
        nvidia-smi --list-gpus | wc -l
    else
        echo 1 # train_gpt falls back to the CPU, and says so
    fi
}
ranks=${RANKS:-$(count_gpus)}
exec "${TRAIN_GPT:-./train_gpt}" "$@" --ranks "$ranks"
