#!/usr/bin/env bash
# Checks the network with the benchmark, then runs a program on all tasks. Submit it from the repository's
# root, in an environment that has tutti-ccl and NumPy:
#
#   sbatch examples/slurm.sbatch
#
#SBATCH --job-name=tutti
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=10
set -euo pipefail

# The ranks prove to each other that they know this. Without it, they use a key in your home folder.
TUTTI_SECRET=$(head -c 32 /dev/urandom | base64)
export TUTTI_SECRET

srun tutti bench allreduce --sizes 1K,1M
srun python "$SLURM_SUBMIT_DIR/examples/arrays.py"
