# docker compose -f docker-compose.yml -f deploy/docker-compose.vllm.yml up
#
# vLLM runs the generation model, and the generation worker only calls it. Needs the NVIDIA Container Toolkit.

x-model: &model ${GENERATE_MODEL:-Qwen/Qwen3-4B-Instruct-2507}

services:
  # It has no key, so it publishes no port.
  vllm:
    image: vllm/vllm-openai:v0.32.0
    restart: unless-stopped
    logging:
      driver: local
    # The image's entry point is `vllm serve`.
    command:
      - *model
      - --port=8000
      - --tensor-parallel-size=${TENSOR_PARALLEL_SIZE:-1}
      - --max-model-len=auto # otherwise it does not start unless the model's longest context fits in memory
      - --enable-auto-tool-choice
      - --tool-call-parser=${TOOL_CALL_PARSER:-hermes} # reads the model's calls; each family has its own
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      VLLM_NO_USAGE_STATS: 1
    ipc: host # its processes pass tensors through shared memory, of which a container has only 64 MB
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    volumes:
      # Weights and compiled kernels. It writes as root, so it does not share the workers' volume.
      - vllm:/root/.cache
      - ./deploy/probe.py:/usr/local/bin/probe:ro
    healthcheck:
      test: [CMD, probe, "http://127.0.0.1:8000/health"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 60m # the first start downloads and compiles the model

  worker:
    environment:
      BUSLOAD_GENERATE: ""

  generate-worker:
    scale: 1
    command: [worker, --generate, *model, --backend-url, "http://vllm:8000", --backend-concurrency, "256"]
    depends_on:
      vllm: { condition: service_healthy }

volumes:
  vllm:
