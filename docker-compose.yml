# A watched pool on one host: `docker compose up -d --scale worker=2`. See docs/operating.md.
name: longshore

x-longshore: &longshore
  image: ${LONGSHORE_IMAGE:-longshore:0.1.0}
  depends_on:
    rabbitmq:
      condition: service_healthy

x-pool: &pool
  # The password goes into a URL, so keep it to letters and digits.
  LONGSHORE_AMQP_URL: amqp://longshore:${RABBITMQ_PASSWORD:-longshore}@rabbitmq:5672
  LONGSHORE_POOL: ${LONGSHORE_POOL:-default}

services:
  rabbitmq:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.2.5-management}
    # The node's name, and so its data directory, comes from this.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: longshore
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-longshore}
    ports:
      - 127.0.0.1:${AMQP_PORT:-5672}:5672
      - 127.0.0.1:${MANAGEMENT_PORT:-15672}:15672
    volumes:
      - broker:/var/lib/rabbitmq
      - ./dashboards/rabbitmq/enabled_plugins:/etc/rabbitmq/enabled_plugins:ro
    # Docker 29 gives a container 1,024 descriptors, and each connection takes one. A container
    # cannot start with more than its engine may grant, so this asks for no more than is ample.
    ulimits:
      nofile:
        soft: 16384
        hard: 16384
    healthcheck:
      # Not rabbitmq-diagnostics: run as root before the server, it would take the Erlang cookie.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  worker:
    <<: *longshore
    build:
      context: .
      dockerfile: worker/Dockerfile
    # LONGSHORE_SECRETS is a directory of logins, keys and CAs, which the workers see as /etc/longshore.
    # LONGSHORE_CREDENTIALS, LONGSHORE_CA_FILE and LONGSHORE_DOCKER_CONFIG name paths in there.
    environment:
      <<: *pool
      # The second root holds the few files that the demo imports.
      LONGSHORE_SOURCE_ROOT: ${LONGSHORE_SOURCES:-/srv/repos},/usr/share/doc/longshore
      LONGSHORE_CONCURRENCY: ${LONGSHORE_CONCURRENCY:-8}
      LONGSHORE_ALLOW_IMAGE: ${LONGSHORE_ALLOW_IMAGE:-}
      LONGSHORE_ALLOW_URL: ${LONGSHORE_ALLOW_URL:-}
      LONGSHORE_CREDENTIALS: ${LONGSHORE_CREDENTIALS:-}
      LONGSHORE_DEFAULT_TTL: ${LONGSHORE_DEFAULT_TTL:-}
      LONGSHORE_MAX_TTL: ${LONGSHORE_MAX_TTL:-}
      LONGSHORE_MAX_SANDBOXES: ${LONGSHORE_MAX_SANDBOXES:-}
      # A config.json there has the logins for private images. This image has no credential helpers.
      DOCKER_CONFIG: ${LONGSHORE_DOCKER_CONFIG:-}
      DOCKER_AUTH_CONFIG: ${DOCKER_AUTH_CONFIG:-}
      LONGSHORE_CACHE_DIR: /var/cache/longshore
      LONGSHORE_CACHE_SIZE: ${LONGSHORE_CACHE_SIZE:-20GiB}
      LONGSHORE_SNAPSHOT_SIZE: ${LONGSHORE_SNAPSHOT_SIZE:-50GiB}
      LONGSHORE_SHUTDOWN_GRACE: 30s
      SSL_CERT_FILE: ${LONGSHORE_CA_FILE:-/etc/ssl/certs/ca-certificates.crt}
      SSL_CERT_DIR: /etc/ssl/certs
      HTTP_PROXY: ${HTTP_PROXY:-}
      HTTPS_PROXY: ${HTTPS_PROXY:-}
      NO_PROXY: ${NO_PROXY:-}
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # At the same path, so that a job names a source as the host and the engine do.
      - ${LONGSHORE_SOURCES:-/srv/repos}:${LONGSHORE_SOURCES:-/srv/repos}:ro
      - ${LONGSHORE_SECRETS:-/dev/null}:/etc/longshore:ro
      - ledger:/var/lib/longshore
      - cache:/var/cache/longshore
    # To reap what git leaves when a fetch is cancelled.
    init: true
    read_only: true
    cap_drop: [ALL]
    # To read sources whoever owns them.
    cap_add: [DAC_OVERRIDE]
    security_opt: [no-new-privileges]
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, longshore, health]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./dashboards/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/longshore.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./dashboards/grafana/longshore.json:/etc/grafana/dashboards/longshore.json:ro
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  demo:
    <<: *longshore
    # Start the workers first. Only they build the image, since Compose can refuse two builds of
    # one tag, and to depend on them would scale them back to one.
    pull_policy: never
    profiles: [demo]
    entrypoint: [sh, /demo-jobs]
    healthcheck:
      disable: true
    environment:
      <<: *pool
      SANDBOX_IMAGE: ${LONGSHORE_IMAGE:-longshore:0.1.0}
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - ./scripts/services/demo-jobs:/demo-jobs:ro

volumes:
  broker:
  cache:
  ledger:
  prometheus:
