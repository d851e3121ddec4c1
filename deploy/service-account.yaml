apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardwise
  # For a workload identity, annotate it with the role that may read the bucket:
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/shardwise
  #   iam.gke.io/gcp-service-account: shardwise@your-project.iam.gserviceaccount.com
automountServiceAccountToken: false # it never talks to Kubernetes
