#!/usr/bin/env bash
# Trains a GPT-2 on FineWeb with the hyper-parameters of llm.c's reproductions, on every GPU of this machine.
# Run it again to resume. Later flags override these.
# Usage: [DATA=shards/fineweb] scripts/train_gpt2.sh 124m|350m|774m|1.5b [FLAGS]
set -euo pipefail
size=${1:-}
case $size in
124m) recipe=(--step-tokens 524288 --steps 18865 --lr 6e-4 --final-lr 0) ;;     # data/fineweb.py
350m) recipe=(--step-tokens 524288 --steps 60000 --lr 3e-4 --final-lr 0) ;;     # data/fineweb.py --sample 100BT
774m) recipe=(--step-tokens 524288 --steps 286102 --lr 2.5e-4 --final-lr 0) ;;  # data/fineweb.py --sample 100BT
1.5b) recipe=(--step-tokens 1048576 --steps 32000 --lr 6e-4 --final-lr 0.1) ;;  # data/fineweb.py --sample 100BT --edu
*)
    echo "error: name a size: 124m, 350m, 774m or 1.5b" >&2
    exit 1
    ;;
esac
data=${DATA:-shards/fineweb}
exec "$(dirname "$0")/launch_local.sh" --model "gpt2-$size" --seq 1024 "${recipe[@]}" \
    --warmup 700 --schedule cosine --weight-decay 0.1 --val-every 250 \
    --train "$data/*train_*.bin" --val "$data/*val_*.bin" --out "run/gpt2-$size" --resume "${@:2}"
