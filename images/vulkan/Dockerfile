# Mesa's Vulkan drivers, among them lavapipe, which needs no GPU. BASE is the cpu image.
ARG BASE
FROM $BASE
RUN apt-get update \
 && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
 && rm -rf /var/lib/apt/lists/*
