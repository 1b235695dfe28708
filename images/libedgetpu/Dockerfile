# The Edge TPU runtime from Google's apt repository. BASE is the cpu image.
ARG BASE
FROM $BASE
ARG VERSION=*
ADD https://packages.cloud.google.com/apt/doc/apt-key.gpg /etc/apt/keyrings/google.asc
RUN chmod a+r /etc/apt/keyrings/google.asc \
 && echo "deb [signed-by=/etc/apt/keyrings/google.asc] https://packages.cloud.google.com/apt coral-edgetpu-stable main" \
        > /etc/apt/sources.list.d/coral-edgetpu.list \
 && apt-get update \
 && apt-get install -y --no-install-recommends "libedgetpu1-std=$VERSION" \
 && rm -rf /var/lib/apt/lists/*
