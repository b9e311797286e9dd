# On-premises machines on a private network, each with Docker, SSH and rsync. From the repository root:
#
#   ray up deploy/on-premises.yaml
#   ray dashboard deploy/on-premises.yaml &
#   ray job submit --address http://127.0.0.1:8265 --working-dir deploy -- covey train experiment.toml --out runs/cartpole --resume
cluster_name: covey

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: ubuntu
  # Every machine must accept this key. It is copied to the head, so use it for nothing else.
  ssh_private_key: ~/.ssh/covey

# Without this section, Covey is installed in the Python of each machine's login shell, which must be 3.14.
docker:
  image: rayproject/ray:2.61.0-py314-gpu  # also runs on machines without a GPU
  container_name: covey
  # The volumes keep results when the container is removed. For an object store, add `--env-file FILE` with
  # its credentials, on every machine: the head writes the run, and the learner's node reads `--data`.
  run_options:
    - --volume covey-output:/home/ray/output
    - --volume covey-runs:/home/ray/output/runs
    - --env COVEY_OUTPUT_ROOT=/home/ray/output

# Covey is installed from this checkout. The other nodes copy it from the head, with the head's versions.
file_mounts:
  ~/covey: .
rsync_exclude: [/.*, /build, /runs, /cluster-home, .peers, __pycache__]
setup_commands:
  # Docker creates the volumes for root.
  - if [ -n "$COVEY_OUTPUT_ROOT" ]; then sudo chown "$(id -u)" "$COVEY_OUTPUT_ROOT"{,/runs}; fi
head_setup_commands:
  - python ~/covey/deploy/install.py head cluster,data,s3,gcs,cuda
worker_setup_commands:
  - python ~/covey/deploy/install.py worker cluster,data,s3,gcs,cuda

# `ray up` generates an authentication token and copies it to the nodes. The dashboard listens on loopback,
# so it is reachable only through the SSH tunnel of `ray dashboard`.
# RAY_CLOUD_INSTANCE_ID is `head_ip`. Ray would otherwise use the default route's address, or loopback.
# The autoscaler relaunches a lost node before it has seen it terminate, and both steps then stall until
# their timeouts. These are 5 and 10 minutes by default.
head_start_ray_commands:
  - ray stop
  - python ~/covey/deploy/register_head.py
  - >-
    RAY_AUTOSCALER_RECONCILE_TERMINATING_STATUS_TIMEOUT_S=1 RAY_AUTOSCALER_RECONCILE_REQUEST_STATUS_TIMEOUT_S=12
    RAY_AUTH_MODE=token RAY_NODE_TYPE_NAME=head ray start --head --port=6379 --dashboard-host=127.0.0.1
    --node-ip-address=$RAY_CLOUD_INSTANCE_ID --autoscaling-config=~/autoscaler.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
