# A job on Kubernetes, for KubeRay 1.6 or later. Build and push the Dockerfile's images, set their names below,
# replace BUCKET, put the object store's AWS_* variables in a Secret named covey-store, and run:
#
#   kubectl apply --validate=strict -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: covey
spec:
  # Each retry gets a new cluster, and --resume continues from the last checkpoint in the object store.
  entrypoint: covey train ppo CartPole-v1 --workers 8 --chunks 8 --learner-gpus 1 --out s3://BUCKET/cartpole --resume
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      serviceType: ClusterIP  # the dashboard is reachable only within the cluster, or by `kubectl port-forward`
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: covey:cpu
              env:
                - {name: COVEY_OUTPUT_ROOT, value: s3://BUCKET/covey}  # for outputs with a relative path, or none
              envFrom:
                - secretRef: {name: covey-store}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: covey:cpu
                resources:
                  limits: {cpu: "4", memory: 8Gi}
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams:
          num-cpus: "1"  # leaves the other cores for the replay buffer and the prefetcher
        template:
          spec:
            containers:
              - name: learner
                image: covey:cuda
                envFrom:
                  - secretRef: {name: covey-store}  # the learner reads `data` itself
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
