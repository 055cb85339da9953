global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lossd
    authorization:
      credentials_file: api-key
    # Every lossd container answers to this name, and each sums its own workers.
    dns_sd_configs:
      - {names: [servers], type: A, port: 8000, refresh_interval: 10s}
