# The images for all node types. From the repository root:
#
#   docker build -f deploy/Dockerfile -t covey:cpu .
#   docker build -f deploy/Dockerfile -t covey:cuda --build-arg KIND=gpu --build-context cpu=docker-image://covey:cpu .
#
# The second image installs the versions that the first one recorded. List your env's packages in requirements.txt.
# Its source can be uploaded with each job, in the working directory.
ARG KIND=cpu
ARG EXTRAS=cluster,data,gcs,s3

FROM rayproject/ray:2.61.0-py314-cpu AS cpu
ARG EXTRAS
COPY --chown=ray pyproject.toml README.md /home/ray/covey/
COPY --chown=ray api /home/ray/covey/api
COPY --chown=ray core /home/ray/covey/core
COPY --chown=ray distributed /home/ray/covey/distributed
COPY --chown=ray envs /home/ray/covey/envs
COPY --chown=ray learners /home/ray/covey/learners
COPY --chown=ray deploy/install.py deploy/requirements.txt /home/ray/covey/deploy/
RUN python /home/ray/covey/deploy/install.py head "${EXTRAS}" --worker-extras cuda

FROM rayproject/ray:2.61.0-py314-gpu AS gpu
ARG EXTRAS
COPY --from=cpu --chown=ray /home/ray/covey /home/ray/covey
RUN python /home/ray/covey/deploy/install.py worker "${EXTRAS},cuda"

FROM ${KIND}
# A mode, not a secret.
# tally ignore=buildkit/SecretsUsedInArgOrEnv
ENV RAY_AUTH_MODE=token
CMD ["covey", "--help"]
