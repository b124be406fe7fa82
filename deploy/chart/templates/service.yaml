{{- $name := .Release.Name }}
{{- $metadata := printf "{name: %s, namespace: %s}" $name .Release.Namespace }}
{{- $backend := merge (dict "kind" "kubernetes" "lease" (printf "%s/%s" .Release.Namespace $name)) .Values.backend }}
{{- $clusters := prepend (.Values.fleet.clusters | default list) (dict "name" .Values.cluster "backend" $backend) }}
apiVersion: v1
kind: ConfigMap
metadata: {{ $metadata }}
data:
  fleet.yaml: |
    {{- merge (dict "version" 1 "clusters" $clusters) .Values.fleet | toYaml | nindent 4 }}
  {{- with .Values.signIn }}
  sign-in.yaml: |
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
# Only the leader opens the database. The volume must have working file locks, as NFS 4 has.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/resource-policy: keep}  # it has the history and what was spent
spec:
  accessModes: [{{ ternary "ReadWriteMany" "ReadWriteOnce" (gt (int .Values.replicas) 1) }}]
  resources: {requests: {storage: {{ .Values.storage.size }}}}
  {{- with .Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: {{ .Values.replicas }}
  # A standby is never ready, so a rolling update would wait for ever.
  strategy: {type: Recreate}
  selector: {matchLabels: {app: {{ $name }}}}
  template:
    metadata:
      labels: {app: {{ $name }}}
      {{- with .Values.signIn }}{{/* it is read only at a start */}}
      annotations: {checksum/sign-in: {{ toYaml . | sha256sum | quote }}}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      securityContext: {runAsNonRoot: true, fsGroup: 8470, fsGroupChangePolicy: OnRootMismatch}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: {{ $name }}}}
      containers:
        - name: gpufleet
          image: {{ .Values.image }}
          args:
            - serve
            - --fleet=/etc/gpufleet/fleet.yaml
            - --host=0.0.0.0
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            {{- if .Values.shadow }}
            - --shadow
            {{- end }}
            {{- if .Values.signIn }}
            - --sign-in=/etc/gpufleet/sign-in.yaml
            {{- end }}
            {{- range .Values.options }}
            - {{ quote . }}
            {{- end }}
          env: [{name: GPUFLEET_STATE, value: /var/lib/gpufleet/state}]
          ports: [{name: https, containerPort: 8470}]
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, initialDelaySeconds: 20, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, periodSeconds: 1, timeoutSeconds: 5}
          resources: {{ toJson .Values.resources }}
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
            {{- range $index, $secret := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /etc/gpufleet-secrets/{{ $secret }}}
            {{- end }}
      volumes:
        - {name: fleet, configMap: {name: {{ $name }}}}
        - {name: tls, secret: {secretName: {{ .Values.tlsSecret | default (printf "%s-self-signed" $name) }}}}
        - {name: state, persistentVolumeClaim: {claimName: {{ $name }}}}
        - {name: scratch, emptyDir: {}}
        {{- range $index, $secret := .Values.secrets }}{{/* 288 is the mode 0440 */}}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, labels: {app: {{ $name }}}}
spec:
  selector: {app: {{ $name }}}
  ports: [{name: https, port: 8470}]
