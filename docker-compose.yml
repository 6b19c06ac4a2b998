# docker compose up --build --scale worker=4
# The tokens, and any other GRADNET_* settings, go in .env. See docs/deploy.md.
name: gradnet

x-node: &node
  build:
    context: .
    dockerfile: deploy/Dockerfile
  env_file:
    - path: .env
      required: false
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 1m # For a worker to write its checkpoint.

services:
  coordinator:
    <<: *node
    command: [coordinator, --listen, "0.0.0.0:7700", --state-dir, /state]
    environment:
      GRADNET_TOKEN: &token ${GRADNET_TOKEN:?put a long random one in .env}
      GRADNET_MONITOR_TOKEN: ${GRADNET_MONITOR_TOKEN:?put a second long random one in .env}
    ports: ["${PUBLISH_AT:-127.0.0.1:7700}:7700"]
    volumes: ["state:/state", /tmp]
    healthcheck:
      # Not urllib, which would go through a proxy that Docker was told of.
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, sys
          connection = http.client.HTTPConnection("127.0.0.1:7700")
          connection.request("GET", "/healthz")
          sys.exit(connection.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 1m
    restart: unless-stopped

  # No name is set: replicas share their settings, and a peer replaces another of its name.
  worker:
    <<: *node
    command: [peer, --out, /out]
    environment:
      GRADNET_COORDINATOR: https://coordinator:7700
      GRADNET_TOKEN: *token
      OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1} # Else each replica would take every core.
      no_proxy: coordinator,${no_proxy:-${NO_PROXY:-localhost}}
    # Shared, so that a worker that comes after the end finds the model and starts no new run.
    volumes: ["out:/out", /tmp]
    depends_on:
      coordinator:
        condition: service_healthy
    deploy:
      replicas: 2
    restart: on-failure:10

  # Not read_only: Compose copies a secret that comes from a variable into the container.
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    secrets: [monitor_token]
    ports: ["127.0.0.1:9090:9090"] # It asks for no token.
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro,z
      - metrics:/prometheus
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

secrets:
  monitor_token:
    environment: GRADNET_MONITOR_TOKEN

volumes:
  state:
  out:
  metrics:
