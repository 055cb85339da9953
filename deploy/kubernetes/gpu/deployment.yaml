apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  # A surge pod would wait for a GPU that the cluster may not have to spare.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: lossd
          resources:
            # Each worker also holds CUDA's libraries and a context.
            requests: {memory: 10Gi}
            limits: {memory: 10Gi, nvidia.com/gpu: 1}
