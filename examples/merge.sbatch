#!/bin/bash
# From this directory, in the environment that has gpulaunch:  sbatch merge.sbatch
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --time=00:20:00

gpulaunch run --protocol ucx --max-time 15m -- python merge.py "$@"
