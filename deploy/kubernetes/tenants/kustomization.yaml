# Has the gateway apply the ConfigMap "tenants" at each start; docs/kubernetes.md says how to make that.
# Turn it on under `components` in deploy/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: gateway
      spec:
        template:
          spec:
            containers:
              - name: gateway
                env:
                  - { name: BUSLOAD_TENANTS_FILE, value: /etc/busload/tenants.json }
                volumeMounts:
                  - { name: tenants, mountPath: /etc/busload, readOnly: true }
            volumes:
              - name: tenants
                configMap: { name: tenants }
