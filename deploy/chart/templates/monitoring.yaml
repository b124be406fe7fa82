{{- $name := .Release.Name }}
{{- $monitoring := .Values.monitoring }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $monitoring.labels }}
{{- if $monitoring.serviceMonitor }}
{{- $tls := dict "serverName" (printf "%s.%s.svc" $name .Release.Namespace) }}
{{- if not .Values.tlsSecret }}
{{- $_ := set $tls "ca" (dict "secret" (dict "name" (printf "%s-self-signed" $name) "key" "tls.crt")) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector: {matchLabels: {app: {{ $name }}}}
  endpoints:
    - port: https
      scheme: https
      interval: 30s
      # A standby is never ready and refuses scrapes, so it would count as a target that is down.
      relabelings: [{action: keep, sourceLabels: [__meta_kubernetes_pod_ready], regex: "true"}]
      authorization:
        credentials:
          name: {{ required "monitoring.tokenSecret must name a Secret with a read-only token" $monitoring.tokenSecret }}
          key: token
      tlsConfig: {{ merge (deepCopy $monitoring.tlsConfig) $tls | toJson }}
{{- end }}
{{- if $monitoring.rules }}
{{- /* The operator labels a target with its Service's name and namespace. */}}
{{- $own := printf "{job=%q, namespace=%q" $name .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace "{job=\"gpufleet\"" $own | nindent 2 }}
{{- end }}
{{- if $monitoring.grafana }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  namespace: {{ .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  gpufleet.json: {{ .Files.Get "monitoring/grafana.json" | toJson }}
{{- end }}
