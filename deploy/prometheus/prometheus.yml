global:
  scrape_interval: 5s

scrape_configs:
  - job_name: gradnet
    authorization:
      credentials_file: /run/secrets/monitor_token # It can read, and can't join the run.
    static_configs:
      - targets: ["coordinator:7700"]
