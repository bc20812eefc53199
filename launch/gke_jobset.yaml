# One v5e slice of 16 chips, on 4 hosts. Set IMAGE (with mtf_lib and its extra [tpu] installed),
# BUCKET, and a SERVICE_ACCOUNT that may write to it, then:
#   kubectl apply -f launch/gke_jobset.yaml
# For several slices, raise `replicas` and the batch axis of the mesh together.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: mtf
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 10  # Each restart resumes from the last checkpoint.
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          parallelism: 4
          completions: 4
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # Time to save after SIGTERM.
              # It writes the bucket as this account, by Workload Identity. hostNetwork would bypass that.
              serviceAccountName: SERVICE_ACCOUNT
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: mtf
                  image: IMAGE
                  command: [mtf]
                  args:
                    - train
                    - --model_dir=gs://BUCKET/run
                    - --data=gs://BUCKET/shards
                    - --gin_file=models/lm_base.gin
                    - --mesh=batch:4,model:4
                    - --steps=100000
                    - --coordinator=auto
                  securityContext:
                    privileged: true
                  resources:
                    limits:
                      google.com/tpu: 4
