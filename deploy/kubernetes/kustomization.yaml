# Three gateways on one store. It needs the Secret `spendstop`: see docs/cluster.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, store.yaml]
images:
  # Set `newName` to the repository of the image that deploy/Dockerfile builds.
  - name: spendstop
    newName: spendstop
    newTag: 0.1.0
configMapGenerator:
  # The ConfigMap's name includes a hash of the file, so a change triggers a rolling restart of the gateways.
  - name: spendstop
    files: [spendstop.toml]
