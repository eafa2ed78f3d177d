# kubectl apply -k deploy
#
# Needs KEDA, the two images and the Secret "busload": see docs/kubernetes.md. This file is here, above
# kubernetes/, so that it can use the same Redis and Prometheus configuration as Compose.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: busload

resources:
  - kubernetes/redis.yaml
  - kubernetes/gateway.yaml
  - kubernetes/embed-worker.yaml
  - kubernetes/generate-worker.yaml
  - kubernetes/flower.yaml
  - kubernetes/prometheus.yaml

# To run the workers on GPUs; and add kubernetes/tenants to the list for a tenants file:
#components: [kubernetes/gpu]

images:
  - { name: busload-gateway, newName: registry.example.com/busload-gateway, newTag: 0.1.0 }
  - { name: busload-worker, newName: registry.example.com/busload-worker, newTag: 0.1.0 }

configMapGenerator:
  - name: redis
    files: [redis.conf]
  - name: prometheus
    files: [prometheus/prometheus.yml, prometheus/alerts.yml]
