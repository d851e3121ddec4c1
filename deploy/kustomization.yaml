apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  [deployment.yaml, service.yaml, service-account.yaml, autoscaler.yaml, disruption-budget.yaml]
labels:
  - pairs: { app.kubernetes.io/name: shardwise }
    includeSelectors: true
images:
  - name: shardwise
    newName: registry.example.org/shardwise # where you pushed the image
    newTag: 0.1.0
configMapGenerator:
  - name: shardwise
    literals:
      - SHARDWISE_CONFIG=/etc/shardwise/service.toml
      - SHARDWISE_DRAIN=20
      - SHARDWISE_CACHE_DIR=/cache
      - SHARDWISE_CACHE_DIR_BYTES=8GiB # below the volume's limit, past which a pod is evicted
  - name: shardwise-mounts
    files: [service.toml]
secretGenerator:
  - name: shardwise
    envs: [secrets.env] # copy secrets.env.example
