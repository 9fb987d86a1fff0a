# docker compose up                 Starts Kafka and two workers, and replays the demo's second day through them
# docker compose --profile gpu up   Also starts a score worker on a GPU
name: bidreplay

x-bidreplay: &bidreplay
  build: .
  init: true
  volumes: [data:/data]

x-worker: &worker
  <<: *bidreplay
  command: serve -m demo/model --kafka kafka:19092
  restart: on-failure
  depends_on:
    kafka: {condition: service_healthy}
    model: {condition: service_completed_successfully}

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server localhost:19092 --list
      interval: 10s
      timeout: 20s
      retries: 12

  model:
    <<: *bidreplay
    entrypoint: [sh, -c, "test -d demo/model || { rm -rf demo && bidreplay demo -o demo; }"]

  worker:
    <<: *worker
    deploy: {replicas: 2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., args: {EXTRAS: "[gpu]"}}
    command: serve -m demo/model --kafka kafka:19092 --only score
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  replay:
    <<: *bidreplay
    command: run demo/logs/imp.20250304.txt -m demo/model --kafka kafka:19092 --workers 0 --patience 180
    depends_on: [worker]

volumes:
  data:
