# Start with `make up`, which builds the images and writes .env. docs/images.md lists the settings.

x-patchkiln: &patchkiln
  image: patchkiln/worker
  pull_policy: never
  init: true
  restart: unless-stopped
  depends_on:
    redis:
      condition: service_healthy
  environment:
    PATCHKILN_REDIS_URL: redis://:${PATCHKILN_REDIS_PASSWORD:?run `make .env`}@redis:6379/0
    PATCHKILN_UID: ${PATCHKILN_UID:-1000}
    PATCHKILN_GID: ${PATCHKILN_GID:-1000}
    # These are passed on only if they are set.
    OTEL_EXPORTER_OTLP_ENDPOINT:
    OTEL_EXPORTER_OTLP_HEADERS:
    OTEL_SERVICE_NAME:

services:
  redis:
    image: patchkiln/redis
    pull_policy: never
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${PATCHKILN_REDIS_PASSWORD:?run `make .env`}
    ports:
      - 127.0.0.1:${PATCHKILN_REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      retries: 60

  worker:
    <<: *patchkiln
    command: patchkiln worker --config /etc/patchkiln/config.toml
    stop_grace_period: 5m # running jobs finish first
    volumes:
      - ${PATCHKILN_CONFIG:-./compose.toml}:/etc/patchkiln/config.toml:ro
      - ${PATCHKILN_REPOS:-./repos}:/repos
      - /var/run/docker.sock:/var/run/docker.sock
      # One data folder for all replicas: they share its caches, and any of them sweeps up after a dead one.
      - data:/var/lib/patchkiln

  api:
    <<: *patchkiln
    command: patchkiln serve --config /etc/patchkiln/config.toml --host 0.0.0.0 --port 8000
    ports:
      - 127.0.0.1:${PATCHKILN_API_PORT:-8000}:8000
    volumes:
      - ${PATCHKILN_CONFIG:-./compose.toml}:/etc/patchkiln/config.toml:ro

volumes:
  redis:
  data:
