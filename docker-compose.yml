# Quantkiln on one machine with NVIDIA GPUs. Copy .env.example to .env first. See docs/deployment.md.
name: quantkiln

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging:
    driver: local

x-database: &database
  QUANTKILN_DATABASE_URL: postgresql://quantkiln@postgres:5432/quantkiln
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in .env, to the output of `openssl rand -hex 24`}

# A name with no value is passed on from .env if it is set there.
x-shared: &shared
  <<: *database
  QUANTKILN_BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in .env, to the output of `openssl rand -hex 24`}@redis:6379/0
  QUANTKILN_STORAGE_URL: ${QUANTKILN_STORAGE_URL:-/data/store}
  QUANTKILN_LOG_FORMAT: json
  QUANTKILN_LOG_LEVEL:
  QUANTKILN_LEASE_SECONDS:
  QUANTKILN_MAX_ATTEMPTS:
  QUANTKILN_KEEP_SCRATCH_DAYS:
  HF_TOKEN:
  HF_ENDPOINT:
  AWS_ENDPOINT_URL:
  AWS_DEFAULT_REGION:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:

x-worker-environment: &worker-environment
  <<: *shared
  HF_HUB_CACHE: /data/hub
  QUANTKILN_LOCK_DIR: /data/locks
  QUANTKILN_HEALTH_FILE: /tmp/quantkiln-alive
  QUANTKILN_KEEP_MODELS_DAYS:
  QUANTKILN_MAX_MODELS_BYTES:

x-ready: &ready
  migrate: {condition: service_completed_successfully}
  redis: {condition: service_healthy}

x-models: &models ${QUANTKILN_MODELS_DIR:-./models}:/models:ro

x-worker: &worker
  <<: *confined
  init: true
  depends_on: *ready
  shm_size: 16gb
  stop_grace_period: 1m
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  # A worker touches the file each time that it renews its entry in the database.
  healthcheck:
    test: find "$$QUANTKILN_HEALTH_FILE" -mmin -2 | grep -q .
    interval: 30s
    start_period: 5m

services:
  postgres:
    <<: *confined
    image: postgres:18
    user: postgres
    command: [postgres, -c, listen_addresses=0.0.0.0, -c, max_connections=300]
    environment:
      POSTGRES_USER: quantkiln
      POSTGRES_DB: quantkiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
      PGPORT: "5432"
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql
    # Over TCP, which the server that the image starts for its first set-up does not answer.
    healthcheck:
      test: [CMD, pg_isready, --quiet, --host=127.0.0.1, --username=quantkiln]
      interval: 5s
      start_period: 1m

  # It carries only wake-ups, so it keeps nothing on disk.
  redis:
    <<: *confined
    image: redis:8
    user: redis
    # By standard input, since every user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        save ""
        requirepass "$$REDISCLI_AUTH"
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env}
    healthcheck:
      test: redis-cli -p 6379 ping | grep -q PONG
      interval: 5s

  migrate:
    <<: *confined
    build: &api-image
      context: .
      dockerfile: docker/api.Dockerfile
    command: [quantkiln, migrate]
    restart: "no"
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *confined
    build: *api-image
    command: [quantkiln, api, --host=0.0.0.0, --port=8400]
    init: true
    read_only: true
    tmpfs: [/tmp]
    environment:
      <<: *shared
      QUANTKILN_LOCAL_ROOTS: /models
      QUANTKILN_TRUSTED_MODELS:
      QUANTKILN_MAX_UPLOAD_BYTES:
      QUANTKILN_READS_PER_MINUTE:
      QUANTKILN_WRITES_PER_MINUTE:
      QUANTKILN_KEEP_ARTIFACTS_DAYS:
      QUANTKILN_WEBHOOK_ALLOWED_NETWORKS:
      FORWARDED_ALLOW_IPS:
    ports:
      - ${QUANTKILN_LISTEN:-127.0.0.1:8400}:8400
    volumes:
      - api:/data/home
      - store:/data/store
      - *models
    depends_on: *ready
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from http.client import HTTPConnection as C; c = C("127.0.0.1", 8400); c.request("GET", "/readyz"); exit(c.getresponse().status != 200)
      interval: 15s
      start_period: 1m

  quantize:
    <<: *worker
    build:
      context: .
      dockerfile: docker/worker.Dockerfile
      target: quantize
    command: [quantkiln, worker, --pool=quantize]
    environment: *worker-environment
    volumes:
      - quantize:/data/home
      - store:/data/store
      - hub:/data/hub
      - locks:/data/locks
      - *models

  verify:
    <<: *worker
    build:
      context: .
      dockerfile: docker/worker.Dockerfile
      target: verify
    command: [quantkiln, worker, --pool=verify]
    environment:
      <<: *worker-environment
      QUANTKILN_PUBLISH_TOKEN:
    volumes:
      - verify:/data/home
      - store:/data/store
      - hub:/data/hub
      - locks:/data/locks
      - *models

volumes:
  postgres:
  store:
  hub:
  locks:
  api:
  quantize:
  verify:
