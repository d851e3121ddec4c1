apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardwise
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shardwise }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
