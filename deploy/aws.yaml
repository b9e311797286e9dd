# A CPU head, spot CPU workers and a GPU learner on AWS. Replace BUCKET by an existing bucket, here
# and below. Then, from the repository root:
#
#   aws cloudformation deploy --template-file deploy/aws-roles.yaml --stack-name covey --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=BUCKET
#   ray up deploy/aws.yaml
#   ray dashboard deploy/aws.yaml &
#   ray job submit --address http://127.0.0.1:8265 --working-dir deploy -- covey train experiment.toml --learner-gpus 1 --out s3://BUCKET/cartpole --resume
cluster_name: covey
max_workers: 9

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # spot instances cannot be stopped
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: covey
  run_options: [--ulimit nofile=65536]
  head_run_options: [--env COVEY_OUTPUT_ROOT=s3://BUCKET/covey]  # for outputs with a relative path, or none

head_node_type: head
available_node_types:
  head:  # runs the driver and writes the run directory
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: covey-head}
      # Ubuntu 24.04 with Docker and an NVIDIA driver for CUDA 13. Ray's default image is too old for JAX.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  workers:
    min_workers: 0  # the autoscaler adds nodes for a run that sets `workers`
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge  # a single type, because floating-point results can differ between CPU models
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
  learner:
    min_workers: 0  # the autoscaler adds this node for a run that sets `learner_gpus`
    max_workers: 1
    resources: {CPU: 1, GPU: 1}  # leaves the other cores for the replay buffer and the prefetcher
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: covey-learner}  # reads `data`
      ImageId: *image
      BlockDeviceMappings: *disk
    docker:
      worker_image: rayproject/ray:2.61.0-py314-gpu
      worker_run_options: [--gpus all]
    worker_setup_commands:
      - python ~/covey/deploy/install.py worker cluster,data,s3,cuda

# Each node installs this checkout and deploy/requirements.txt, with the versions that the head resolved.
file_mounts:
  ~/covey: .
rsync_exclude: [/.*, /build, /runs, /cluster-home, .peers, __pycache__]  # a leading slash spares api/runs
setup_commands: []
head_setup_commands:
  - python ~/covey/deploy/install.py head cluster,data,s3 boto3 --worker-extras cuda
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
