# The NVIDIA container runtime adds the host's driver. CUDA's libraries come as NVIDIA's wheels,
# so that each stage has the release that its tool was built for. BASE is the compilers image.
ARG BASE
FROM $BASE
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
