#!/usr/bin/env bash
# Several hosts on this machine:
#   launch/local_cluster.sh --hosts 2 -- train --model_dir runs/a --mesh batch:2,model:2
exec mtf launch local "$@"
