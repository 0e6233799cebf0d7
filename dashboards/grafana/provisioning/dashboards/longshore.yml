apiVersion: 1
providers:
  - name: Longshore
    type: file
    options:
      path: /etc/grafana/dashboards
