# The CUDA image. From the repository's root: docker build -f docker/Dockerfile -t megarl .
# The layers go from the slowest to change to the fastest, so that editing megarl compiles nothing.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04
ENV VIRTUAL_ENV=/opt/megarl UV_NO_CACHE=1
ENV PATH=$VIRTUAL_ENV/bin:$PATH
WORKDIR /src

COPY docker/install/system.sh docker/install/
RUN docker/install/system.sh

COPY constraints.txt ./
COPY docker/install/python.sh docker/install/
RUN docker/install/python.sh

ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0"
ARG MAX_JOBS=8
COPY docker/install/kernels.sh docker/install/
RUN docker/install/kernels.sh

COPY . .
RUN uv pip install --compile-bytecode --constraints constraints.txt '.[gpu,wandb]' \
    && docker/install/check.sh
WORKDIR /workspace
CMD ["megarl", "doctor"]
