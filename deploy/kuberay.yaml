# A cluster on Kubernetes, for the KubeRay operator. It has never been applied to one.
# Build and push deploy/Dockerfile, put its name in `image`, and make the two secrets as docs/deployment.md says.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvrelay
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams:
      object-store-memory: "104857600"
    template:
      spec:
        securityContext: &owner {fsGroup: 1001, fsGroupChangePolicy: OnRootMismatch}
        # This makes the pod's certificate. The image turns on Ray's TLS wherever it finds one.
        initContainers: &certify
          - name: certify
            image: &image kvrelay:latest
            command:
              - bash
              - -c
              # KubeRay sets FQ_RAY_IP to the name by which workers reach the head. Add any other names that clients use.
              - ~/.kvrelay/source/deploy/node.sh certify "$FQ_RAY_IP" kvrelay kvrelay."$NAMESPACE"{,.svc,.svc.cluster.local}
            env:
              - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            resources:
              limits: {cpu: 500m, memory: 256Mi}
            volumeMounts:
              - {name: authority, mountPath: /home/kvrelay/.kvrelay/source/deploy/authority, readOnly: true}
              - &certificate {name: certificate, mountPath: /home/kvrelay/.kvrelay/tls}
        volumes:
          - &authority {name: authority, secret: {secretName: kvrelay-authority}}
          - &certificate-volume {name: certificate, emptyDir: {medium: Memory}}
          - {name: state, persistentVolumeClaim: {claimName: kvrelay-state}}
        containers:
          - name: head
            image: *image
            volumeMounts: &mounts
              - *certificate
              - {name: state, mountPath: /home/kvrelay/.local/state}
            envFrom: &secrets
              - secretRef: {name: kvrelay}
            env:  # Any setting of `kvrelay serve` may go here.
              - {name: KVRELAY_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
              - {name: KVRELAY_PREFILL, value: "1"}
              - {name: KVRELAY_DECODE, value: "1"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            lifecycle:
              postStart:
                exec:
                  command:
                    - bash
                    - -c
                    - timeout 300 bash -c 'until ray health-check; do sleep 1; done' && ~/.kvrelay/source/deploy/node.sh serve
  # kvrelay_prefill and kvrelay_decode count the workers in each pod: one for each GPU.
  # A group's pods share one claim. For more than one replica, make that claim ReadWriteMany.
  # For RDMA, add your device plugin's resource to `limits`, and the IPC_LOCK capability.
  workerGroupSpecs:
    - groupName: prefill
      replicas: 1
      minReplicas: 1
      maxReplicas: 16
      rayStartParams:
        object-store-memory: "104857600"
        resources: '"{\"kvrelay_prefill\": 1}"'
      template:
        spec: &worker
          securityContext: *owner
          initContainers: *certify
          volumes:
            - *authority
            - *certificate-volume
            - {name: state, persistentVolumeClaim: {claimName: kvrelay-prefill}}
          containers:
            - name: worker
              image: *image
              volumeMounts: *mounts
              envFrom: *secrets
              # KubeRay's own init container calls the head. It copies this container's `env`, but not its `envFrom`.
              env:
                - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: kvrelay, key: RAY_AUTH_TOKEN}}}
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
    - groupName: decode
      replicas: 1
      minReplicas: 1
      maxReplicas: 16
      rayStartParams:
        object-store-memory: "104857600"
        resources: '"{\"kvrelay_decode\": 1}"'
      template:
        spec:
          <<: *worker
          volumes:
            - *authority
            - *certificate-volume
            - {name: state, persistentVolumeClaim: {claimName: kvrelay-decode}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector: {ray.io/cluster: kvrelay, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
# Named contexts are kept here, so they outlive the head's pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
# Updated weights and the disk cache are kept on these two, so they outlive the workers' pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-prefill
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-decode
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
# UCX and collectives are not encrypted, so only the cluster's own pods may reach any port but these two.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay
spec:
  podSelector: &pods
    matchLabels: {ray.io/cluster: kvrelay}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *pods}]
    - ports: [{port: 8000}, {port: 50051}]
