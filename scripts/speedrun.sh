#!/usr/bin/env bash
# From a folder of text to a trained model, its samples and its loss plot. Run it again to resume.
# FLAGS go to train_gpt and override those below: --tokenizer, --precision fp8, --steps, --model tiny on a CPU.
# Usage: scripts/speedrun.sh TEXT OUT [FLAGS]
set -euo pipefail
if (($# < 2)); then
    echo "error: name the text and a folder for the run: $0 TEXT OUT [FLAGS]" >&2
    exit 1
fi
text=$1 out=$2 root=$(dirname "$0")/..
[[ -n ${TRAIN_GPT:-} ]] || make --no-print-directory -C "$root" binary >&2
train_gpt=${TRAIN_GPT:-$root/train_gpt}

"$train_gpt" --model qwen3-124m --tokenizer bytes --train "$text" --out "$out" --resume "${@:3}"
[[ -d $out/model ]] || exit 0 # it was stopped, and has said so

for seed in 1 2 3; do
    echo "--- sample $seed"
    "$train_gpt" sample --model "$out/model" --seed "$seed" --temperature 0.8
    echo
done | tee "$out/samples.txt"

# Only this needs Python, with matplotlib. `make test` leaves one in this environment.
PATH=${XDG_CACHE_HOME:-$HOME/.cache}/train_gpt/venv/bin:$PATH python3 "$root/scripts/plot.py" "$out" --x seconds --out "$out/loss.png"
