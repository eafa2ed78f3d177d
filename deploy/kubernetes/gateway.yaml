apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  # For more replicas, and rolling updates, make the claim below ReadWriteMany.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: gateway }
  template:
    metadata:
      labels: { app: gateway }
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # It converts what an earlier release has stored, if there is any, once that release's workers have stopped.
        - name: migrate
          image: busload-gateway
          args: [migrate, --wait, "600"]
          env:
            - name: BUSLOAD_REDIS_URL
              valueFrom:
                secretKeyRef: { name: busload, key: redis-url }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      containers:
        - name: gateway
          image: busload-gateway
          args: [gateway, --host, 0.0.0.0, --port, "8000", --data-dir, /data]
          env:
            - name: BUSLOAD_REDIS_URL
              valueFrom:
                secretKeyRef: { name: busload, key: redis-url }
            - name: BUSLOAD_API_KEY
              valueFrom:
                secretKeyRef: { name: busload, key: api-key }
            - { name: BUSLOAD_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: files, mountPath: /data }
      volumes:
        - name: files
          persistentVolumeClaim: { claimName: gateway-files }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gateway-files
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: api # for callers
spec:
  selector: { app: gateway }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  clusterIP: None # so that DNS gives Prometheus every replica
  publishNotReadyAddresses: true
  selector: { app: gateway }
  ports:
    - { name: http, port: 8000 }
