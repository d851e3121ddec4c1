apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardwise
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: shardwise }
