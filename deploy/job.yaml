# The runtime environment of a Ray job that trains experiment.toml. From this directory:
#
#   ray job submit --runtime-env job.yaml -- covey train experiment.toml --out runs/cartpole --resume
#
# Ray uploads this directory to the nodes, so it may also contain the source of a custom env.
# A relative `out` is under the cluster's COVEY_OUTPUT_ROOT, or else under the head's home directory.
working_dir: .
excludes: [runs/, cluster-home/, .venv/]
