# docker compose -f docker-compose.yml -f deploy/docker-compose.sentinel.yml up
#
# Two replicas and three Sentinels, so that no accepted request dies with any one node. See docs/failover.md.
# They have fixed addresses: a stopped container's name does not resolve, and a Sentinel stalls on such a lookup.

x-environment: &environment
  REDISCLI_AUTH: ${REDIS_PASSWORD:-}
  FIRST_PRIMARY: ${REDIS_NETWORK:-172.29.90}.10
  SENTINELS: ${REDIS_NETWORK:-172.29.90}.21 ${REDIS_NETWORK:-172.29.90}.22 ${REDIS_NETWORK:-172.29.90}.23

x-server: &server
  image: redis:7.4-alpine
  restart: unless-stopped
  logging:
    driver: local
  user: redis

x-script: &script ./deploy/sentinel.sh:/etc/redis/sentinel.sh:ro
x-config: &config ./deploy/redis.conf:/etc/redis/redis.conf:ro

x-node: &node
  <<: *server
  command: [sh, /etc/redis/sentinel.sh, node, /etc/redis/redis.conf, --maxmemory, "${REDIS_MAXMEMORY:-2gb}"]
  stop_grace_period: 30s
  healthcheck:
    test: [CMD-SHELL, redis-cli -h $$ADDRESS -p 6379 ping | grep -q PONG]
    interval: 2s
    timeout: 5s
    start_period: 5m

x-sentinel: &sentinel
  <<: *server
  command: [sh, /etc/redis/sentinel.sh, sentinel, /data]
  healthcheck:
    test: [CMD-SHELL, redis-cli -h $$ADDRESS -p 26379 ping | grep -q PONG]
    interval: 2s
    timeout: 5s
    start_period: 30s

x-busload: &busload
  environment:
    BUSLOAD_REDIS_URL: "sentinel://:${REDIS_PASSWORD_IN_URL:-${REDIS_PASSWORD:-}}@\
      ${REDIS_NETWORK:-172.29.90}.21:26379,${REDIS_NETWORK:-172.29.90}.22:26379,${REDIS_NETWORK:-172.29.90}.23:26379/0\
      ?master=busload&min_replicas=1&sentinel_password=${REDIS_PASSWORD_IN_URL:-${REDIS_PASSWORD:-}}"

services:
  redis:
    <<: *node
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.10" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.10" } }
    volumes: [*script, *config, "redis:/data"]

  redis-2:
    <<: *node
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.11" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.11" } }
    volumes: [*script, *config, "redis-2:/data"]

  redis-3:
    <<: *node
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.12" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.12" } }
    volumes: [*script, *config, "redis-3:/data"]

  sentinel-1:
    <<: *sentinel
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.21" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.21" } }
    volumes: [*script, "sentinel-1:/data"]

  sentinel-2:
    <<: *sentinel
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.22" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.22" } }
    volumes: [*script, "sentinel-2:/data"]

  sentinel-3:
    <<: *sentinel
    environment: { <<: *environment, ADDRESS: "${REDIS_NETWORK:-172.29.90}.23" }
    networks: { default: { ipv4_address: "${REDIS_NETWORK:-172.29.90}.23" } }
    volumes: [*script, "sentinel-3:/data"]

  migrate:
    <<: *busload
    depends_on:
      redis-2: { condition: service_healthy }
      sentinel-1: { condition: service_healthy }
      sentinel-2: { condition: service_healthy }
  gateway: *busload
  worker: *busload
  embed-worker: *busload
  generate-worker: *busload
  flower: *busload

networks:
  default:
    ipam:
      config:
        - subnet: ${REDIS_NETWORK:-172.29.90}.0/24
          ip_range: ${REDIS_NETWORK:-172.29.90}.128/25 # for the other services

volumes:
  redis-2:
  redis-3:
  sentinel-1:
  sentinel-2:
  sentinel-3:
