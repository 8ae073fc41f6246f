#!/usr/bin/env bash
# Fuzzes the parsers of safetensors headers, token shards and checkpoints, all at once, under the address and
# undefined-behaviour sanitizers. Logs and findings go to build/fuzz. Needs clang-22 and libclang-rt-22-dev.
#
#     dev/fuzz/run.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || targets=(safetensors shard checkpoint)
out=build/fuzz
mkdir -p $out/{safetensors,shard,checkpoint}.corpus

# One sound input of each kind to start from.
echo '{"a":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]},"b":{"dtype":"BF16","shape":[4],"data_offsets":[16,24]},
"c":{"dtype":"F16","shape":[4],"data_offsets":[24,32]},"__metadata__":{"format":"pt"}}' >$out/safetensors.corpus/header
{ printf '\x88\xd8\x34\x01\x01\0\0\0\x04' && head -c 1023 /dev/zero; } >$out/shard.corpus/llmc
{ printf 'BIN.TOK\n\x02\0\0\0\x04\0\0\0\x02' && head -c 1015 /dev/zero; } >$out/shard.corpus/llmq
printf "\x93NUMPY\x01\0\x21\0{'descr': '<i4', 'shape': (1,), }a\0\0\0" >$out/shard.corpus/numpy
for format in v1 v2; do
    tail -c +22 dev/tests/checkpoint_$format/checkpoints/*/checkpoint.json >$out/checkpoint.corpus/$format
done

declare -A sources=(
    [safetensors]="gpt/model/safetensors.cpp"
    [shard]="gpt/text/shard.cpp"
    [checkpoint]="gpt/train/checkpoint.cpp $(echo gpt/model/{config,config_json,parameters,safetensors,values}.cpp)"
)
for target in "${targets[@]}"; do
    read -ra files <<<"dev/fuzz/$target.cpp gpt/files.cpp ${sources[$target]}"
    clang++-22 -std=c++23 --gcc-install-dir="$(dirname "$(g++ -print-libgcc-file-name)")" -I. -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
        "${files[@]}" -lz -o "$out/$target"
done

declare -A jobs
for target in "${targets[@]}"; do
    "$out/$target" "$out/$target.corpus" -max_total_time="$seconds" -timeout=25 -artifact_prefix="$out/$target-" \
        2>"$out/$target.log" &
    jobs[$target]=$!
done
status=0
for target in "${targets[@]}"; do
    wait "${jobs[$target]}" || status=1
    echo "$target: $(tail -n 1 "$out/$target.log")"
done
exit $status
