global:
  scrape_interval: 5s

scrape_configs:
  - job_name: gradnet
    scheme: https
    tls_config:
      insecure_skip_verify: true # It can't recognise the coordinator by a token, as workers do.
    authorization:
      credentials_file: /run/secrets/monitor_token # It can read, and can't join the run.
    static_configs:
      - targets: ["coordinator:7700"]
