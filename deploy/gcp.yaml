# A CPU head, spot CPU workers and a GPU learner on Google Cloud. Replace PROJECT, and BUCKET by an existing
# bucket of that project, here and below. Then, from the repository root:
#
#   ray up deploy/gcp.yaml
#   ray dashboard deploy/gcp.yaml &
#   ray job submit --address http://127.0.0.1:8265 --working-dir deploy -- covey train experiment.toml --learner-gpus 1 --out gs://BUCKET/cartpole --resume
cluster_name: covey
max_workers: 9

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: covey
  run_options: [--ulimit nofile=65536]
  head_run_options: [--env COVEY_OUTPUT_ROOT=gs://BUCKET/covey]  # for outputs with a relative path, or none

head_node_type: head
available_node_types:
  head:  # runs the driver and writes the run directory; the service account that Ray creates has access to Cloud Storage
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            # CUDA 13 needs NVIDIA's driver 580 or later. JAX brings its own CUDA libraries.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  workers:
    min_workers: 0  # the autoscaler adds nodes for a run that sets `workers`
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      machineType: c2d-highcpu-16  # a single type, because floating-point results can differ between CPU models
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}
      disks: *disk
  learner:
    min_workers: 0  # the autoscaler adds this node for a run that sets `learner_gpus`
    max_workers: 1
    resources: {CPU: 1, GPU: 1}  # leaves the other cores for the replay buffer and the prefetcher
    node_config:
      machineType: g2-standard-8
      scheduling: {onHostMaintenance: TERMINATE}
      serviceAccounts:  # the head's account, with a scope that only reads `data`
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/devstorage.read_only]
      disks: *disk
    docker:
      worker_image: rayproject/ray:2.61.0-py314-gpu
      worker_run_options: [--gpus all]
    worker_setup_commands:
      - python ~/covey/deploy/install.py worker cluster,data,gcs,cuda

# Not every release of the image has Docker and NVIDIA's container toolkit.
initialization_commands:
  - >-
    command -v docker || (sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install --yes docker.io nvidia-container-toolkit &&
    sudo systemctl restart docker)
  - sudo chown $USER /var/run/docker.sock  # a new group would not apply to Ray's open SSH connection

# Each node installs this checkout and deploy/requirements.txt, with the versions that the head resolved.
file_mounts:
  ~/covey: .
rsync_exclude: [/.*, /build, /runs, /cluster-home, .peers, __pycache__]  # a leading slash spares api/runs
setup_commands: []
head_setup_commands:
  - python ~/covey/deploy/install.py head cluster,data,gcs google-api-python-client --worker-extras cuda
worker_setup_commands:
  - python ~/covey/deploy/install.py worker cluster

# `ray up` generates an authentication token and copies it to the nodes. The dashboard listens on loopback,
# so it is reachable only through the SSH tunnel of `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
