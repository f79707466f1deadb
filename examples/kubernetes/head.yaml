# The head, the volume that holds its run, and the name by which workers find it.
# See docs/clusters.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: asyncrl-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: asyncrl-head
spec:
  selector:
    app.kubernetes.io/name: asyncrl
    app.kubernetes.io/component: head
  ports:
    - port: 7400
      targetPort: guests
---
apiVersion: batch/v1
kind: Job
metadata:
  name: asyncrl-head
spec:
  # Each new pod resumes from the newest checkpoint on the volume.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore  # An eviction is no fault of the run's.
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob  # Bad settings won't get better.
        onExitCodes:
          containerName: head
          operator: In
          values: [2]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asyncrl
        app.kubernetes.io/component: head
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # The head saves on SIGTERM.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # Or each mount would open the token to the group.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: head
          image: asyncrl:0.1.0
          args:
            - train
            - --env=CartPole-v1
            - --dir=/runs/cartpole  # Not the volume's root, which may hold lost+found.
            - --listen=0.0.0.0:7400
            - --set=envs=0
            - --set=cluster.advertise=asyncrl-head
          env:
            - name: ASYNCRL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: asyncrl
                  key: token
          ports:
            - name: guests
              containerPort: 7400
          readinessProbe:
            tcpSocket:
              port: guests
            periodSeconds: 2
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: runs
              mountPath: /runs
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: asyncrl-runs
