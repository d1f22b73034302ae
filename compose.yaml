# A scaled hub behind TLS. docs/deployment.md says what to put in `.env`.
name: roundhouse

x-hub: &hub
  build: .
  restart: unless-stopped
  env_file: .env # any other setting, such as those of S3
  environment:
    DATABASE_URL: postgresql://roundhouse:${POSTGRES_PASSWORD:?set it in .env}@postgres/roundhouse
    REDIS_URL: redis://redis/0
    ROUNDHOUSE_SECRET_KEY: ${ROUNDHOUSE_SECRET_KEY:?set it in .env}
    ROUNDHOUSE_PUBLIC_URL: https://${ROUNDHOUSE_DOMAIN:?set it in .env}
    ROUNDHOUSE_ALLOWED_HOSTS: ${ROUNDHOUSE_DOMAIN},localhost
    ROUNDHOUSE_HTTPS_ONLY: "true"
  volumes:
    - files:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  web:
    <<: *hub
    command: web --host 0.0.0.0
    deploy:
      replicas: 2
    ulimits:
      nofile: 65536
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:8000/healthz')"]
      start_period: 60s

  worker:
    <<: *hub
    command: worker
    deploy:
      replicas: 2

  beat:
    <<: *hub
    command: beat

  postgres:
    image: postgres:17
    restart: unless-stopped
    command: -c max_connections=200 # each of the hub's processes may take 20
    environment:
      POSTGRES_USER: roundhouse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=roundhouse]
      interval: 5s

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds nothing that has to last

  proxy:
    image: caddy:2
    restart: unless-stopped
    ports: ["80:80", "443:443"]
    environment:
      ROUNDHOUSE_DOMAIN: ${ROUNDHOUSE_DOMAIN}
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    depends_on: [web]

volumes:
  files:
  database:
  certificates:
