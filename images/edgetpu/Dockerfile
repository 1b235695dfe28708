# The Edge TPU compiler. BASE is the libedgetpu image, which has Google's apt repository.
ARG BASE
FROM $BASE
ARG VERSION=*
RUN apt-get update \
 && apt-get install -y --no-install-recommends "edgetpu-compiler=$VERSION" \
 && rm -rf /var/lib/apt/lists/*
