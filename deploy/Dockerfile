# From the checkout's root: docker build --file deploy/Dockerfile --tag kvrelay .
# It has never been built. The torch wheel brings CUDA, so the host needs only a driver of version 580 or newer.
# Debian 12 has g++ 12, which builds the CPU kernels.
FROM python:3.11-slim-bookworm
COPY --from=mambaorg/micromamba:2.0.5 /bin/micromamba /usr/local/bin/

# KubeRay's probes use wget.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1001 kvrelay
USER 1001
ENV HOME=/home/kvrelay
WORKDIR $HOME
RUN mkdir -p .kvrelay/source

COPY --chown=1001 pyproject.toml setup.py constraints.txt README.md .kvrelay/source/
COPY --chown=1001 deploy/node.sh deploy/environment.sh deploy/certificates.py deploy/kvrelay.yaml .kvrelay/source/deploy/
COPY --chown=1001 kvrelay .kvrelay/source/kvrelay
# The last file keeps Ray from asking the clouds' metadata addresses where it is running.
RUN export PIP_NO_CACHE_DIR=1 MAMBA_ROOT_PREFIX=/tmp/mamba \
    && .kvrelay/source/deploy/node.sh install && .kvrelay/source/deploy/node.sh install-ucx \
    && rm -rf /tmp/mamba && mkdir -p .local/state && echo '{}' > ray_bootstrap_config.yaml
# pip goes on when the kernels fail to compile, and the image must not.
RUN [ "$(uname -m)" != x86_64 ] || .kvrelay/venv/bin/python -c 'import kvrelay.kernels._vector'

# Contexts, the disk cache and updated weights are kept under this folder.
VOLUME $HOME/.local/state

# Every bash reads BASH_ENV, and KubeRay starts Ray through bash.
ENV BASH_ENV=$HOME/.kvrelay/source/deploy/environment.sh \
    PATH=$HOME/.kvrelay/venv/bin:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000 50051
ENTRYPOINT ["bash", "-c", "exec kvrelay \"$@\"", "kvrelay"]
