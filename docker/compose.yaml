# docker compose -f docker/compose.yaml up --build, then open http://127.0.0.1:8000
name: shardwise

x-shardwise: &shardwise
  build: { context: .., dockerfile: docker/Dockerfile }
  environment:
    AWS_ENDPOINT: http://minio:9000
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: &user sample
    AWS_SECRET_ACCESS_KEY: &password sample-password # MinIO has no port outside this network
  read_only: true
  cap_drop: [ALL]

services:
  minio:
    build: { context: ., dockerfile: minio.Dockerfile }
    environment:
      MINIO_ROOT_USER: *user
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9000"]
      interval: 2s
      retries: 30

  sample:
    <<: *shardwise
    entrypoint: [python, /sample.py, "s3://sample/shells.zarr"]
    volumes: ["./sample.py:/sample.py:ro"]
    healthcheck: { disable: true }
    depends_on:
      minio: { condition: service_healthy }

  shardwise:
    <<: *shardwise
    command: [serve, --config, /etc/shardwise/service.toml, --cors, "*"]
    volumes: ["./service.toml:/etc/shardwise/service.toml:ro"]
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 25s
    depends_on:
      sample: { condition: service_completed_successfully }
