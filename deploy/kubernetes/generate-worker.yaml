# The model is named twice: in the worker's arguments, and in the autoscaler's query.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: generate-worker
spec:
  selector:
    matchLabels: { app: generate-worker }
  template:
    metadata:
      labels: { app: generate-worker }
    spec:
      terminationGracePeriodSeconds: 320
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: busload-worker
          args: [worker, --generate, HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - name: BUSLOAD_REDIS_URL
              valueFrom:
                secretKeyRef: { name: busload, key: redis-url }
            - { name: BUSLOAD_METRICS_HOST, value: 0.0.0.0 }
            - { name: BUSLOAD_METRICS_PORT, value: "9400" }
            - { name: BUSLOAD_LOG_FORMAT, value: json }
            # New weights cannot go on with a stream, so let it end here.
            - { name: BUSLOAD_GRACE_PERIOD, value: "300" }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: busload, key: hf-token, optional: true }
          ports:
            - { name: metrics, containerPort: 9400 }
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
          readinessProbe: # not while the model loads, or Redis is away
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: # the worker sizes its threads and caches to these limits
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: generate-worker
spec:
  clusterIP: None # so that DNS gives Prometheus every replica
  publishNotReadyAddresses: true
  selector: { app: generate-worker }
  ports:
    - { name: metrics, port: 9400 }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: generate-worker
spec:
  scaleTargetRef: { name: generate-worker }
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 300
  fallback: { failureThreshold: 3, replicas: 1 }
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.busload.svc:9090
        # Every gateway reports the same number, hence max. A model has no series, and takes no requests, until
        # a worker has registered it, hence the 1.
        query: max(busload_workers_wanted{kind="generate",model="HuggingFaceTB/SmolLM2-135M-Instruct"}) or vector(1)
        threshold: "1"
