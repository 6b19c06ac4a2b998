# Write tokens.env, name your image, then: kubectl apply -k deploy/kubernetes
# See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - coordinator.yaml
  - workers.yaml

# For a cluster that has no ReadWriteMany storage.
# components: [one-node]

images:
  - name: gradnet
    newName: registry.example.com/gradnet
    newTag: latest

secretGenerator:
  - name: gradnet-tokens
    envs: [tokens.env] # GRADNET_TOKEN and GRADNET_MONITOR_TOKEN. Git ignores the file.

configMapGenerator:
  - name: gradnet-settings
    envs: [settings.env]

labels:
  - pairs:
      app.kubernetes.io/name: gradnet
    includeSelectors: true
