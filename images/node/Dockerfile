# A node of a cluster on Kubernetes: matrix and Ray. A pod has no Docker engine, so stages run as
# plain processes, and this holds what the images cpu, compilers and vulkan would give them.
# From the top of a checkout: docker build -f images/node/Dockerfile -t matrix-node .
ARG BASE=debian:bookworm-slim
FROM $BASE
# KubeRay starts Ray with bash, and probes it with wget.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
        ca-certificates g++ gcc git libbz2-1.0 libc6-dev libegl1 libexpat1 libffi8 libgomp1 \
        liblzma5 libreadline8 libsqlite3-0 libssl3 libstdc++6 libvulkan1 libxext6 make \
        mesa-vulkan-drivers patchelf python3-venv wget \
 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /usr/src/matrix/
COPY images /usr/src/matrix/images
COPY jobs /usr/src/matrix/jobs
COPY matrix /usr/src/matrix/matrix
ARG PIP_INDEX_URL
# Ray's extra has the agents that answer those probes. The links are where a login shell looks.
RUN python3 -m venv /opt/matrix \
 && /opt/matrix/bin/pip install --no-cache-dir /usr/src/matrix "ray[default]" \
 && ln -s /opt/matrix/bin/matrix /opt/matrix/bin/ray /usr/local/bin/ \
 && useradd --create-home --uid 1000 matrix

# NVIDIA's container runtime adds the driver. Some clusters, GKE among them, mount it here instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=/opt/matrix/bin:$PATH:/usr/local/nvidia/bin \
    RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/matrix
