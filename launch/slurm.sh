#!/usr/bin/env bash
# Any number of tasks on a node, which share its GPUs. It needs `mtf` on the PATH and the model directory on shared storage:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm.sh \
#     train --model_dir runs/a --mesh batch:2,model:8
# The tasks get SIGTERM two minutes before the time limit, and save. A job that Slurm requeues
# after a preemption resumes by itself.
#SBATCH --job-name=mtf
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
trap : TERM  # If srun got it, it would kill the tasks before they have saved.
srun --kill-on-bad-exit=1 mtf "$@" --coordinator=auto
