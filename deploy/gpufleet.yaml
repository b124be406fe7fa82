# Two replicas, of which one leads. It needs rbac.yaml, your image, and a TLS Secret named gpufleet-tls.
# deploy/render writes it from the chart.
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gpufleet, namespace: gpufleet}
data:
  fleet.yaml: |
    clusters:
    - backend:
        kind: kubernetes
        lease: gpufleet/gpufleet
      name: main
    version: 1
---
# Only the leader opens the database. The volume must have working file locks, as NFS 4 has.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpufleet
  namespace: gpufleet
  annotations: {helm.sh/resource-policy: keep}  # it has the history and what was spent
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: gpufleet, namespace: gpufleet, labels: {app: gpufleet}}
spec:
  selector: {app: gpufleet}
  ports: [{name: https, port: 8470}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpufleet, namespace: gpufleet}
spec:
  replicas: 2
  # A standby is never ready, so a rolling update would wait for ever.
  strategy: {type: Recreate}
  selector: {matchLabels: {app: gpufleet}}
  template:
    metadata:
      labels: {app: gpufleet}
    spec:
      serviceAccountName: gpufleet
      securityContext: {runAsNonRoot: true, fsGroup: 8470, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: gpufleet}}
      containers:
        - name: gpufleet
          image: gpufleet:0.1.0
          args:
            - serve
            - --fleet=/etc/gpufleet/fleet.yaml
            - --host=0.0.0.0
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
          env: [{name: GPUFLEET_STATE, value: /var/lib/gpufleet/state}]
          ports: [{name: https, containerPort: 8470}]
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, initialDelaySeconds: 20, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, periodSeconds: 1, timeoutSeconds: 5}
          resources: {"requests":{"cpu":"1","memory":"1Gi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: fleet, mountPath: /etc/gpufleet}
            - {name: tls, mountPath: /etc/tls}
            - {name: state, mountPath: /var/lib/gpufleet}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: fleet, configMap: {name: gpufleet}}
        - {name: tls, secret: {secretName: gpufleet-tls}}
        - {name: state, persistentVolumeClaim: {claimName: gpufleet}}
        - {name: scratch, emptyDir: {}}
