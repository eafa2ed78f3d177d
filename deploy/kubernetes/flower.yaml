apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
spec:
  replicas: 1
  selector:
    matchLabels: { app: flower }
  template:
    metadata:
      labels: { app: flower }
    spec:
      terminationGracePeriodSeconds: 10
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: flower
          image: busload-gateway
          args: [flower, --host, 0.0.0.0, --port, "5555"]
          env:
            - name: BUSLOAD_REDIS_URL
              valueFrom:
                secretKeyRef: { name: busload, key: redis-url }
            - name: BUSLOAD_FLOWER_LOGIN
              valueFrom:
                secretKeyRef: { name: busload, key: flower-login }
            - { name: BUSLOAD_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 5555 }
          startupProbe:
            httpGet: { path: /healthcheck, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthcheck, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthcheck, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: { app: flower }
  ports:
    - { name: http, port: 5555 }
