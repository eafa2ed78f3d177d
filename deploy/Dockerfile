# Build from the repository's root:
#
#   docker build -f deploy/Dockerfile --target gateway .    the gateway and Flower; no torch
#   docker build -f deploy/Dockerfile --target worker .     the workers, for a CPU or a GPU

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
# A new volume takes its owner from the folder that it covers.
RUN python -m venv /opt/venv \
 && useradd --uid 10001 --user-group --create-home busload \
 && install -d -o busload -g busload /data /models
COPY deploy/probe.py /usr/local/bin/probe
COPY constraints.txt /opt/busload/
WORKDIR /home/busload
ENTRYPOINT ["busload"]

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY src /src/src
COPY batching /src/batching
COPY producers /src/producers
COPY workers /src/workers
RUN pip wheel --no-deps --wheel-dir /dist /src

FROM base AS gateway
COPY --from=wheel /dist /opt/busload
RUN pip install -c /opt/busload/constraints.txt "$(ls /opt/busload/*.whl)[gateway,flower,otel]"
USER 10001
EXPOSE 8000 5555

FROM base AS worker
# Triton builds its link to the GPU's driver at run time, from C. Python's headers come with the base image.
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
# Empty means pip's own index, whose torch for Linux brings CUDA with it. PyTorch's CPU index saves gigabytes.
ARG TORCH_INDEX=
# A layer of its own, below busload's, so that an edit neither fetches nor ships torch again.
RUN pip install -c /opt/busload/constraints.txt --no-deps ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch \
 && pip install -c /opt/busload/constraints.txt torch
COPY --from=wheel /dist /opt/busload
RUN pip install -c /opt/busload/constraints.txt "$(ls /opt/busload/*.whl)[worker,otel]"
# Compiled kernels go on the models' volume, so that they outlive the container, and need no home folder.
ENV HF_HOME=/models TRITON_CACHE_DIR=/models/busload/triton
USER 10001
EXPOSE 9400
