# The CUDA image. From the repository's root: make image
# The layers go from the slowest to change to the fastest, so that editing megarl compiles nothing.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM $BASE
ENV VIRTUAL_ENV=/opt/megarl UV_NO_CACHE=1
ENV PATH=$VIRTUAL_ENV/bin:$PATH
WORKDIR /src

COPY docker/install/system.sh docker/install/
RUN docker/install/system.sh

# KubeRay needs Ray's dashboard. The other packages compile the kernels.
COPY constraints.txt ./
COPY docker/install/python.sh docker/install/
RUN docker/install/python.sh 'ray[default]' cmake ninja pybind11 setuptools wheel

ARG MAX_JOBS=8
COPY docker/install/kernels.sh docker/install/
RUN docker/install/kernels.sh

# APEX is a git URL or a folder that the build can see. If it is empty, Apex is left out.
# The `apex` on PyPI is an unrelated package.
ARG APEX=git+https://github.com/NVIDIA/apex@10417aceddd7d5d05d7cbf7b0fc2daad1105f8b4
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0"
COPY docker/install/apex.sh docker/install/
RUN docker/install/apex.sh

COPY . .
RUN uv pip install --compile-bytecode --constraints constraints.txt '.[gpu,wandb,mlflow,prometheus]' \
    && docker/install/check.sh
WORKDIR /workspace
CMD ["megarl", "doctor"]
