# Two gateways on one store. See docs/cluster.md.
name: spendstop

x-gateway: &gateway
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  environment:
    SPENDSTOP_STORE_PASSWORD: ${SPENDSTOP_STORE_PASSWORD:?choose a password for the store}
    SPENDSTOP_ADMIN_TOKEN: ${SPENDSTOP_ADMIN_TOKEN:?choose an admin token of 16 characters or more}
    OPENAI_API_KEY: ${OPENAI_API_KEY:?set the provider key}
  configs:
    - source: settings
      target: /etc/spendstop/spendstop.toml
  depends_on:
    store:
      condition: service_healthy
  networks: [default, store]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Slightly more than `wait` plus `timeout` of the `agent` preset, so that calls in flight can finish.
  stop_grace_period: 18m
  healthcheck:
    # The image has no HTTP client.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/4000 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && head -n 1 <&3 | grep -q ' 200 '
    interval: 10s
    timeout: 3s

services:
  # Each gateway has its own volume, whose checkpoint file lets it detect that the store has lost data.
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:4000:4000"]
    volumes: ["gateway-1:/var/lib/spendstop"]
  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:4010:4000"]
    volumes: ["gateway-2:/var/lib/spendstop"]
  store:
    image: valkey/valkey:9
    command:
      [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory, 1gb, --maxmemory-policy, noeviction,
       --requirepass, "${SPENDSTOP_STORE_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${SPENDSTOP_STORE_PASSWORD}
    networks: [store]
    volumes: ["store:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "valkey-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 1m

configs:
  settings:
    file: spendstop.toml

networks:
  store:
    internal: true

volumes:
  gateway-1:
  gateway-2:
  store:
