# Two replicas, each with a volume for its model. This file has never been applied to a cluster.
# First: kubectl create secret generic ktserve --from-file=api-key
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ktserve
spec:
  serviceName: ktserve-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ktserve}
  template:
    metadata:
      labels: {app: ktserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "10002"
    spec:
      # More than the preStop pause and KT_DRAIN_TIMEOUT together.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        fsGroup: 10002
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ktserve
          image: ktserve:0.1.0  # built from deploy/Dockerfile, under your registry's name
          env:
            - {name: KT_MODEL, value: ibm-granite/granite-3.1-1b-a400m-instruct}
            - {name: KT_QUANTIZE, value: q8_0}
            - {name: KT_API_KEY_FILE, value: /etc/ktserve/api-key}
            - {name: KT_DRAIN_TIMEOUT, value: "120"}
          ports:
            - {name: http, containerPort: 10002}
          resources:
            limits: {cpu: "8", memory: 16Gi}  # for a GPU, add nvidia.com/gpu: 1
          # Two days, in which 1 TB arrives at 50 Mbit/s. A killed pod starts its unfinished file again, so a short
          # limit can keep a download from ever ending. A server that cannot start exits, and needs no limit.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 34560
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /health: it is 503 while a daemon is being restarted, and killing the pod would reload every weight.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # On several NUMA nodes, add SYS_NICE. Without it the default seccomp profile may refuse to bind memory.
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/ktserve}
            - {name: tmp, mountPath: /tmp}
            - {name: key, mountPath: /etc/ktserve, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: key
          secret: {secretName: ktserve}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# Names each replica, as ktserve-0.ktserve-replicas, for a router that keeps a conversation with its cache.
apiVersion: v1
kind: Service
metadata:
  name: ktserve-replicas
spec:
  clusterIP: None
  selector: {app: ktserve}
  ports:
    - {name: http, port: 10002, targetPort: http}
---
# Any ready replica, for use without a router.
apiVersion: v1
kind: Service
metadata:
  name: ktserve
spec:
  selector: {app: ktserve}
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 10002, targetPort: http}
