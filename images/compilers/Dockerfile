# For Nuitka, and for packages that are built from C or C++ sources. BASE is the cpu image.
ARG BASE
FROM $BASE
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ gcc libc6-dev make patchelf \
 && rm -rf /var/lib/apt/lists/*
