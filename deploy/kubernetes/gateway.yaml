# Not a Deployment: each gateway needs a persistent data directory to detect that the store has lost data.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spendstop
spec:
  replicas: 3
  serviceName: spendstop
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: spendstop }
  template:
    metadata:
      labels: { app: spendstop }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Slightly more than `wait` plus `timeout` of the `agent` preset, so that calls in flight can finish.
      terminationGracePeriodSeconds: 1080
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
            matchLabels: { app: spendstop }
      containers:
        - name: gateway
          image: spendstop
          envFrom:
            - secretRef: { name: spendstop }
          ports:
            - { name: http, containerPort: 4000 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
          # Not /readyz: a restart would lose the usage that is buffered until the store is reachable again.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the listener at once, and the Service needs a few seconds to stop routing requests to the pod.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            # Above `buffered_bytes`, which defaults to 1 GiB.
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/spendstop, readOnly: true }
            - { name: data, mountPath: /var/lib/spendstop }
      volumes:
        - name: settings
          configMap: { name: spendstop }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: spendstop
spec:
  selector: { app: spendstop }
  ports:
    - { name: http, port: 4000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spendstop
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: spendstop }
