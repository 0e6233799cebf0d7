global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: longshore
    # Compose's DNS gives one address for each replica.
    dns_sd_configs: [{ names: [worker], type: A, port: 9464, refresh_interval: 10s }]

  - job_name: rabbitmq
    # The plain /metrics adds all queues together.
    metrics_path: /metrics/detailed
    params:
      family: [queue_coarse_metrics, queue_consumer_count]
    static_configs: [{ targets: ["rabbitmq:15692"] }]
    # The dashboard and the alerts select queues by these two labels.
    metric_relabel_configs:
      - source_labels: [queue]
        regex: longshore\.([a-z]+)\..*
        target_label: kind
      - source_labels: [queue]
        regex: longshore\.[a-z]+\.([^.]+).*
        target_label: pool
