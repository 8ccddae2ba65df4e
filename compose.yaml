# The demo in containers: `docker compose up`. Its secrets are public, so its ports are on loopback only.
name: queue-doctor

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: demo-owner
    # The workers expect a fresh database each time.
    tmpfs: [/var/lib/postgresql/data]
    healthcheck:
      # Over TCP: the server that runs during initialisation answers on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  workers:
    image: node:24-slim
    user: node
    init: true
    working_dir: /tmp
    tmpfs: [/tmp]
    volumes:
      - ./service/queue_doctor/demo/scenes/pgboss_workers:/workers:ro
    environment:
      DEMO_DATABASE_URL: &owner postgres://postgres:demo-owner@postgres:5432/postgres
    command:
      - bash
      - -ec
      - |
        cp /workers/package*.json /workers/*.mjs .
        npm ci --ignore-scripts --no-audit --no-fund
        exec node main.mjs --detached > >(tee progress.log)
    healthcheck:
      test: [CMD, grep, -qx, ready, /tmp/progress.log]
      interval: 2s
      retries: 150
    depends_on:
      postgres: {condition: service_healthy}

  # Makes the role that can only read the queue, once the workers have made its tables.
  grants:
    image: postgres:17
    user: postgres
    volumes:
      - ./deploy/compose/grants.sql:/grants.sql:ro
    command:
      - psql
      - --set=ON_ERROR_STOP=1
      - --file=/grants.sql
      - --command=ALTER ROLE queue_doctor PASSWORD 'demo-reader'
      - *owner
    depends_on:
      workers: {condition: service_healthy}

  queue-doctor:
    build: .
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 256m
    stop_grace_period: 30s
    environment:
      QUEUE_DOCTOR_DATABASE_URL: postgres://queue_doctor:demo-reader@postgres:5432/postgres
      QUEUE_DOCTOR_TOKEN_FILE: /run/secrets/token
      QUEUE_DOCTOR_REFRESH_SECONDS: "15"
      QUEUE_DOCTOR_HISTORY: /var/lib/queue-doctor/history.db
    volumes:
      - history:/var/lib/queue-doctor
    secrets: [token]
    ports: ["127.0.0.1:8642:8642"]
    depends_on:
      grants: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    # It starts empty like the database, so that no page is held over from an earlier run.
    tmpfs: ["/tmp"]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/tmp/data]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    secrets: [token]
    ports: ["127.0.0.1:9090:9090"]
    depends_on: [queue-doctor]

volumes:
  history:

secrets:
  token:
    file: deploy/compose/token
