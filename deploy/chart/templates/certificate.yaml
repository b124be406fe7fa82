{{- if not .Values.tlsSecret }}
{{- $name := printf "%s-self-signed" .Release.Name }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}{{/* clients have it, so an upgrade keeps it */}}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $host := printf "%s.%s.svc" .Release.Name .Release.Namespace }}
  {{- $made := genSelfSignedCert .Release.Name (list "127.0.0.1") (list $host "localhost") 3650 }}
  tls.crt: {{ b64enc $made.Cert }}
  tls.key: {{ b64enc $made.Key }}
  {{- end }}
{{- end }}
