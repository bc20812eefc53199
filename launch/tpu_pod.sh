#!/usr/bin/env bash
# A Cloud TPU, under either runner (see docs/guides/pods.md):
#   launch/tpu_pod.sh --tpu NAME --zone ZONE --project PROJECT -- train --model_dir gs://BUCKET/a
exec mtf launch tpu "$@"
