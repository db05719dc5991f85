# A job for KubeRay 1.6 or later, on 8 nodes of 8 GPUs: kubectl apply -f docker/rayjob.yaml
# It needs the image where the cluster can pull it, a ReadWriteMany claim named megarl-workspace with the
# data, and, for HF_TOKEN and WANDB_API_KEY, a secret named megarl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: megarl
spec:
  # `megarl sweep` and `megarl eval` take the same settings. The host memory is the limit below.
  entrypoint: >-
    megarl-job run megarl train cluster/llama3.3-70b-grpo run.dir=/workspace/runs/llama
    cluster.address=auto cluster.host_memory_gb=900
  backoffLimit: 3 # each try gets a new cluster, and continues from the newest checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: &ray
        disable-usage-stats: "true"
      template: &node
        spec:
          terminationGracePeriodSeconds: 1800 # for the last step and its checkpoint
          containers:
            - name: ray
              image: megarl
              workingDir: /workspace
              # Kubernetes would end Ray at once, and the run with it. This holds the pod until the run has saved.
              lifecycle:
                preStop:
                  exec: {command: [megarl-job, stop]}
              env:
                - {name: CLUSTER_NAME, valueFrom: {fieldRef: {fieldPath: "metadata.labels['ray.io/cluster']"}}}
                - {name: MEGARL_JOB_DIR, value: "/workspace/jobs/$(CLUSTER_NAME)"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "1800"} # by default Ray kills a job 3 s after stopping it
                - {name: MEGARL_CONTAINER, value: "1"}
                - {name: HF_HOME, value: /workspace/huggingface}
                - {name: TRITON_HOME, value: /root/.cache}
                - {name: TORCHINDUCTOR_CACHE_DIR, value: /root/.cache/torchinductor}
                - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: RAY_process_group_cleanup_enabled, value: "true"}
              envFrom:
                - secretRef: {name: megarl, optional: true}
              resources:
                # No limit on CPUs, which would throttle the ranks. Shared memory counts as memory.
                requests: {cpu: 64, memory: 900Gi}
                limits:
                  memory: 900Gi
                  nvidia.com/gpu: 8 # for InfiniBand, add the resource that your RDMA plugin offers
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
                # The code reward's sandbox needs these, to create user namespaces:
                # seccompProfile: {type: Unconfined}
                # appArmorProfile: {type: Unconfined}
              volumeMounts:
                - {name: workspace, mountPath: /workspace}
                # Compiled kernels outlive the pod. Each node has its own folder, as compilers race on shared ones.
                - {name: workspace, mountPath: /root/.cache, subPathExpr: "cache/$(NODE_NAME)"}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: workspace
              persistentVolumeClaim: {claimName: megarl-workspace}
            - name: shared-memory
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 7
        minReplicas: 7
        maxReplicas: 7
        rayStartParams: *ray
        template: *node
