# Mesa's Vulkan drivers, among them lavapipe, which needs no GPU. BASE is the cpu image.
ARG BASE
FROM $BASE
# NVIDIA's Vulkan driver, which its container runtime adds for `graphics`, loads EGL and Xext.
RUN apt-get update \
 && apt-get install -y --no-install-recommends libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
