# Keeps the workers on the coordinator's node, where they can share a ReadWriteOnce volume.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: gradnet-out
      spec:
        accessModes: [ReadWriteOnce]
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: gradnet-worker
      spec:
        template:
          spec:
            affinity:
              podAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels:
                        app.kubernetes.io/name: gradnet
                        app.kubernetes.io/component: coordinator
