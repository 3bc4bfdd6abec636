# prometheus --config.file deploy/monitoring/prometheus.yaml
global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: outrider
    # With --api-key, and without --public-metrics:
    # authorization:
    #   credentials_file: outrider.key
    static_configs:
      - targets: ["127.0.0.1:30000"] # one target speaks for every replica
