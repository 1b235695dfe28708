# The NVIDIA container runtime adds the host's driver; CUDA's libraries come as NVIDIA's wheels,
# and compiling kernels needs a host compiler. BASE is the compilers image.
ARG BASE
FROM $BASE
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
