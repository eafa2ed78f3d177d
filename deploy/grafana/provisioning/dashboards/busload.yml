apiVersion: 1
providers:
  - name: busload
    type: file
    options:
      path: /etc/grafana/dashboards
