# Build from the repository's root:
#
#   docker build -f deploy/Dockerfile --target gateway .    the gateway and Flower; no torch
#   docker build -f deploy/Dockerfile --target worker .     the workers, for a CPU or a GPU

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

FROM scratch AS source
COPY pyproject.toml README.md /src/
COPY src /src/src
COPY batching /src/batching
COPY producers /src/producers
COPY workers /src/workers

FROM base AS build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
RUN python -m venv /opt/venv
COPY constraints.txt /src/

FROM build AS build-gateway
COPY --from=source /src /src
RUN pip install -c constraints.txt ".[gateway,flower,otel]"

FROM build AS build-worker
# Empty means pip's own index, whose torch for Linux brings CUDA with it. PyTorch's CPU index saves gigabytes.
ARG TORCH_INDEX=
# Before the source, so that an edit does not fetch torch again. Only torch itself comes from that index.
RUN pip install -c constraints.txt --no-deps ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch \
 && pip install -c constraints.txt torch
COPY --from=source /src /src
RUN pip install -c constraints.txt ".[worker,otel]"

FROM base AS runtime
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home busload \
 && install -d -o busload -g busload /data /models
COPY deploy/probe.py /usr/local/bin/probe
USER 10001
WORKDIR /home/busload
ENTRYPOINT ["busload"]

FROM runtime AS gateway
COPY --from=build-gateway /opt/venv /opt/venv
EXPOSE 8000 5555

FROM runtime AS worker
COPY --from=build-worker /opt/venv /opt/venv
ENV HF_HOME=/models
EXPOSE 9400
