# What manylinux wheels and a user's own interpreter expect of a system, and git for builds that
# take their version from it. Python itself is mounted from the cache.
ARG BASE=debian:bookworm-slim
FROM $BASE
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
        ca-certificates git libbz2-1.0 libexpat1 libffi8 libgomp1 liblzma5 libreadline8 \
        libsqlite3-0 libssl3 libstdc++6 \
 && rm -rf /var/lib/apt/lists/*
