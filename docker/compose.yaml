# Three nodes to try fanout on. From the top of the checkout:
#
#   docker compose -f docker/compose.yaml up -d --build
#   fanout run -F docker/cluster/ssh_config -H docker/hosts.txt examples/ring_allreduce.py
#   docker compose -f docker/compose.yaml down
#
# The nodes see the checkout, read-only, at its own path. BASE_IMAGE chooses another Debian image.

x-image: &image
  build:
    context: .
    args:
      BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}

x-node: &node
  <<: *image
  depends_on:
    keys:
      condition: service_completed_successfully
  volumes:
    - ./cluster:/keys:ro
    - ..:${PWD}:ro

services:
  keys:
    <<: *image
    command: [/docker/make-keys, "${PWD}/docker/cluster"]
    network_mode: none
    volumes:
      - .:/docker
  node1:
    <<: *node
    hostname: node1
    ports: ["127.0.0.1:2201:22"]
  node2:
    <<: *node
    hostname: node2
    ports: ["127.0.0.1:2202:22"]
  node3:
    <<: *node
    hostname: node3
    ports: ["127.0.0.1:2203:22"]
