# Guests that step envs. Scale them at any time, and delete them when the run has ended.
# See docs/clusters.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: asyncrl-workers
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: asyncrl
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asyncrl
        app.kubernetes.io/component: worker
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: asyncrl:0.1.0
          args:
            - join
            - asyncrl-head:7400
            - --set=patience=null  # However long the head's next pod takes to be placed.
          env:
            - name: ASYNCRL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: asyncrl
                  key: token
          resources:
            limits:
              cpu: "2"  # A guest starts one worker for each CPU of this limit.
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
