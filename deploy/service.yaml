apiVersion: v1
kind: Service
metadata:
  name: shardwise
spec:
  ports:
    - { name: http, port: 80, targetPort: http }
