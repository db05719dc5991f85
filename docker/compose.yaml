# One container a machine. Every machine needs the same MEGARL_HEAD, MEGARL_NODES and RAY_AUTH_TOKEN,
# and WORKSPACE, a folder that they all share for data and runs.
#   RECIPE=cluster/llama3.3-70b-grpo docker compose -f docker/compose.yaml up head
#   docker compose -f docker/compose.yaml up worker
name: megarl

x-node: &node
  image: megarl
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  network_mode: host
  ipc: host # shared memory, for NCCL and Ray's object store
  cap_add: [IPC_LOCK]
  # The code reward's sandbox needs this, to create user namespaces:
  # security_opt: [seccomp=unconfined, apparmor=unconfined]
  devices: [/dev/infiniband] # remove this on machines without InfiniBand
  ulimits:
    memlock: -1
    nofile: 1048576
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?give all nodes one secret, such as the output of openssl rand -hex 32}
    MEGARL_HEAD: ${MEGARL_HEAD:?give the head's address}
    MEGARL_NODES: ${MEGARL_NODES:-1}
    MEGARL_CONTAINER: 1
    HF_TOKEN:
    WANDB_API_KEY:
  volumes:
    - ${WORKSPACE:?give a folder that all nodes share}:/workspace
    - cache:/root/.cache # models and compiled kernels

services:
  head:
    <<: *node
    command:
      - megarl-node
      - head
      - megarl
      - train
      - ${RECIPE:-cluster/qwen3-8b-grpo}
      - cluster.address=auto
      - cluster.nodes=${MEGARL_NODES:-1}
    stop_grace_period: 30m # for the last step and its checkpoint
  worker:
    <<: *node
    command: [megarl-node, worker]
    restart: unless-stopped

volumes:
  cache:
