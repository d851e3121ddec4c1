apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardwise
spec: # the autoscaler sets the replicas
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    spec:
      serviceAccountName: shardwise
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service of this name would set SHARDWISE_PORT to a URL
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: shardwise }
      containers:
        - name: shardwise
          image: shardwise
          envFrom:
            - configMapRef: { name: shardwise }
            - secretRef: { name: shardwise }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep listening until the Service has stopped sending
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: mounts, mountPath: /etc/shardwise, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp } # for deflated members of zip files
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      volumes:
        - { name: mounts, configMap: { name: shardwise-mounts } }
        - { name: cache, emptyDir: { sizeLimit: 10Gi } }
        - { name: tmp, emptyDir: {} }
