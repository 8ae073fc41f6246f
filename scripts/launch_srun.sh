#!/usr/bin/env bash
# Trains under Slurm. A job that is pre-empted and requeued goes on from its last checkpoint.
# Usage: sbatch --nodes 8 scripts/launch_srun.sh --model gpt2-1.5b --train '/data/*.bin' --out /data/run
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# Five minutes before the time limit, the ranks are asked to save and stop.
#SBATCH --signal=TERM@300
set -euo pipefail
exec srun "${TRAIN_GPT:-./train_gpt}" "$@" --resume
