# docker build -t lossd .
# docker build -t lossd:cuda --build-arg BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04 .
ARG BASE=debian:bookworm-slim

# g++ and Python's headers stay in the image, since kernels are compiled for the processor that it runs on.
FROM ${BASE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl g++ python3 python3-dev tini \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv
RUN python3 -m venv /opt/lossd
ENV PATH=/opt/lossd/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# torch has a layer to itself, so that a change to lossd does not fetch it again.
# PyTorch's index of CPU wheels makes the CPU image gigabytes smaller: see docs/deployment.md.
ARG TORCH_INDEX=
COPY constraints.txt ./
RUN pip install -c constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md ./
COPY clients/python clients/python
COPY service service
RUN pip install -c constraints.txt '.[server,otel]'

FROM system
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp lossd \
    && install -d -o lossd -g lossd /var/lib/lossd /var/cache/lossd
COPY --from=build /opt/lossd /opt/lossd
ENV PATH=/opt/lossd/bin:$PATH \
    LOSSD_HOST=0.0.0.0 \
    LOSSD_DATA_DIR=/var/lib/lossd \
    LOSSD_KERNEL_CACHE=/var/cache/lossd
USER 10001:10001
VOLUME ["/var/lib/lossd", "/var/cache/lossd"]
EXPOSE 8000 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD curl -fsSk --noproxy '*' "http${LOSSD_TLS_CERT:+s}://127.0.0.1:${LOSSD_HTTP_PORT:-8000}/readyz"
ENTRYPOINT ["tini", "-s", "--", "lossd"]
CMD ["serve"]
