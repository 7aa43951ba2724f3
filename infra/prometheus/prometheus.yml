global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # By DNS, so that every replica of a scaled service is found.
  - job_name: mutoscope
    dns_sd_configs:
      - type: A
        port: 8080
        names:
          - gateway-eu
          - gateway-us
          - router-eu
          - router-us
          - worker-eu
          - worker-us
          - worker-gpu
          - aggregator
          - store
          - connector
