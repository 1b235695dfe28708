# A cluster for KubeRay, with a group of CPU nodes and one of GPU nodes that both start empty.
# Put the name under which you pushed this folder's image in place of matrix-node.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: matrix
spec:
  rayVersion: "2.61.0"
  # KubeRay makes a Secret, and gives each container its token. Whoever has it can run code here.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # A node that leaves takes its environments along, and they take minutes to build.
    idleTimeoutSeconds: 300
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # It runs the driver, and no attempt.
    template:
      spec:
        containers:
          - name: head
            image: &image matrix-node
            resources:
              requests: &head { cpu: "2", memory: 8Gi }
              limits: *head
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: node
              image: *image
              resources:
                requests: &cpu { cpu: "8", memory: 32Gi, ephemeral-storage: 50Gi }
                limits: *cpu
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          # Add a nodeSelector for one model of GPU: a run compares results on one model only.
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: node
              image: *image
              resources:
                # Each release of CUDA in a sweep takes several gigabytes.
                requests: &gpu { cpu: "4", memory: 32Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: 1 }
                limits: *gpu
