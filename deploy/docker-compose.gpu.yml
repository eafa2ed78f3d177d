# docker compose -f docker-compose.yml -f deploy/docker-compose.gpu.yml up
#
# Needs the NVIDIA Container Toolkit. Replicas have identical settings, so each sees every GPU, and takes the
# least used one when it starts.

x-gpu-worker: &gpu-worker
  build:
    args:
      # Not TORCH_INDEX, which may name the CPU build. Empty means pip's own index, whose torch is for CUDA 13.
      TORCH_INDEX: ${CUDA_TORCH_INDEX:-}
  environment: &gpu-environment
    BUSLOAD_DEVICE: cuda # so that a missing driver is an error, not a slow worker
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  worker:
    <<: *gpu-worker
    image: busload-worker-gpu
    pull_policy: build
    environment:
      <<: *gpu-environment
      BUSLOAD_EMBED: &embedder ${EMBED_MODEL:-BAAI/bge-large-en-v1.5}
      BUSLOAD_GENERATE: &generator ${GENERATE_MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      # The KV cache would otherwise leave no room for --scale embed-worker=2.
      BUSLOAD_GPU_HEADROOM_BYTES: ${GPU_HEADROOM_BYTES:-4GiB}

  embed-worker:
    <<: *gpu-worker
    image: busload-embed-worker-gpu
    pull_policy: build
    command: [worker, --embed, *embedder]

  generate-worker:
    <<: *gpu-worker
    image: busload-generate-worker-gpu
    pull_policy: build
    command: [worker, --generate, *generator]
