global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Compose answers a service's name with the address of every replica.
scrape_configs:
  - job_name: busload-gateway
    # Once keys exist, tenants' series need the operator's. ../prometheus.sh turns the next line on.
    #authorization: { credentials_file: api-key }
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8000
        refresh_interval: 5s

  - job_name: busload-worker
    dns_sd_configs:
      - names: [worker, embed-worker, generate-worker]
        type: A
        port: 9400
        refresh_interval: 5s
