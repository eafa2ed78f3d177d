# docker compose up --build
#
# Every port is published on loopback only, so this starts with no secrets set. That needs Docker Engine 28 or later:
# earlier ones let the local network reach such ports. Settings are in .env.example; the manual is docs/deployment.md.
name: busload

x-redis-url: &redis-url
  BUSLOAD_REDIS_URL: redis://:${REDIS_PASSWORD_IN_URL:-${REDIS_PASSWORD:-}}@redis:6379/0

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # it rotates

x-busload: &busload
  <<: *service
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    migrate: { condition: service_completed_successfully }

x-check: &check
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 30s

# No names and no host ports here, so that there can be any number of replicas.
x-worker: &worker
  <<: *busload
  build:
    context: .
    dockerfile: deploy/Dockerfile
    target: worker
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  environment: &worker-environment
    <<: *redis-url
    BUSLOAD_METRICS_HOST: 0.0.0.0
    BUSLOAD_METRICS_PORT: 9400
    BUSLOAD_EVENTS: ${BUSLOAD_EVENTS:-}
    BUSLOAD_LOG_FORMAT: ${BUSLOAD_LOG_FORMAT:-}
    HF_TOKEN: ${HF_TOKEN:-}
  cpus: ${WORKER_CPUS:-0}
  volumes:
    - models:/models
  stop_grace_period: 40s # a worker finishes its running requests for 20 s, and then hands the rest back
  healthcheck:
    <<: *check
    test: [CMD, probe, "http://127.0.0.1:9400/ready"]
    start_period: 20m # the first start downloads the models

x-generating-environment: &generating-environment
  <<: *worker-environment
  BUSLOAD_ADAPTER: ${GENERATE_ADAPTERS:-}
  BUSLOAD_GRACE_PERIOD: 300 # new weights cannot go on with a stream, so let it end here

services:
  redis:
    <<: *service
    image: redis:7.4-alpine
    command:
      - redis-server
      - /etc/redis/redis.conf
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --requirepass
      - ${REDIS_PASSWORD:-}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-}
    ports:
      - 127.0.0.1:${REDIS_PORT:-6390}:6379
    volumes:
      - ./deploy/redis.conf:/etc/redis/redis.conf:ro
      - redis:/data
    stop_grace_period: 30s
    healthcheck:
      <<: *check
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 2s
      start_period: 5m # it replays its log first

  # It converts what an earlier release has stored, if there is any, and exits.
  migrate:
    <<: *busload
    build: { context: ., dockerfile: deploy/Dockerfile, target: gateway }
    command: [migrate, --wait, "60"]
    environment: *redis-url
    restart: "no"
    depends_on:
      redis: { condition: service_healthy }

  gateway:
    <<: *busload
    build: { context: ., dockerfile: deploy/Dockerfile, target: gateway }
    # A key, once set, is enforced in spite of --no-auth.
    command: [gateway, --host, 0.0.0.0, --port, "8000", --data-dir, /data, --no-auth]
    environment:
      <<: *redis-url
      BUSLOAD_API_KEY: ${BUSLOAD_API_KEY:-}
      BUSLOAD_ALLOWED_HOSTS: gateway,${BUSLOAD_ALLOWED_HOSTS:-}
      BUSLOAD_LOG_FORMAT: ${BUSLOAD_LOG_FORMAT:-}
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-8000}:8000
    volumes:
      - files:/data
    stop_grace_period: 40s
    healthcheck:
      <<: *check
      test: [CMD, probe, "http://127.0.0.1:8000/ready"]

  # It serves both models, in one process. BUSLOAD_RERANK, BUSLOAD_MODELS and the like add others.
  worker:
    <<: *worker
    scale: ${WORKERS:-1}
    command: [worker]
    environment:
      <<: *generating-environment
      BUSLOAD_MEMORY_SHARED_BY: ${WORKERS:-1}
      BUSLOAD_EMBED: &embedder ${EMBED_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      BUSLOAD_GENERATE: &generator ${GENERATE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    stop_grace_period: 320s

  # These two add workers for one model alone, as with --scale embed-worker=4.
  embed-worker:
    <<: *worker
    scale: 0
    command: [worker, --embed, *embedder]

  generate-worker:
    <<: *worker
    scale: 0
    command: [worker, --generate, *generator]
    environment: *generating-environment
    stop_grace_period: 320s

  flower:
    <<: *busload
    build: { context: ., dockerfile: deploy/Dockerfile, target: gateway }
    command: [flower, --host, 0.0.0.0, --port, "5555", --no-auth]
    environment:
      <<: *redis-url
      BUSLOAD_FLOWER_LOGIN: ${BUSLOAD_FLOWER_LOGIN:-}
      BUSLOAD_API_KEY: ${BUSLOAD_API_KEY:-} # with this set and no login, Flower changes nothing
      BUSLOAD_ALLOWED_HOSTS: flower,${BUSLOAD_ALLOWED_HOSTS:-}
      BUSLOAD_LOG_FORMAT: ${BUSLOAD_LOG_FORMAT:-}
    ports:
      - 127.0.0.1:${FLOWER_PORT:-5555}:5555
    healthcheck:
      <<: *check
      test: [CMD, probe, "http://127.0.0.1:5555/healthcheck"]

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, /etc/prometheus.sh]
    command: [--storage.tsdb.path=/prometheus]
    environment:
      # It has no login, so it is not given the gateway's key unasked.
      PROMETHEUS_API_KEY: ${PROMETHEUS_API_KEY:-}
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus.sh:/etc/prometheus.sh:ro
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    depends_on:
      prometheus: { condition: service_healthy }
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  redis:
  models:
  files:
  prometheus:
  grafana:
