apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lossd
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: lossd}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lossd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: lossd}
