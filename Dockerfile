# docker build -t lossd .
# docker build -t lossd:cuda --build-arg DEVICE=cuda .
ARG BASE=debian:bookworm-slim

# g++ stays in the image for the less usual kernels, and Python's headers for a GPU's.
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
# The usual wheel brings gigabytes of CUDA libraries, which are all that a GPU needs beside its driver.
ARG DEVICE=
ARG TORCH_INDEX=
COPY constraints.txt ./
RUN if [ "$DEVICE" = cuda ] || [ -n "${CUDA_VERSION:-}" ]; then \
        pip install -c constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch; \
    else \
        pip install -c constraints.txt --no-deps --index-url "${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" torch; \
    fi
COPY pyproject.toml README.md ./
COPY clients/python clients/python
COPY service service
RUN pip install -c constraints.txt '.[server,otel]'

# Kernels go into the installation, where no volume hides them. AVX2's run wherever the image is taken.
ARG LOSSES=
RUN install -d /opt/lossd/share/lossd/kernels \
    && if [ "$(uname -m)" = x86_64 ]; then export ATEN_CPU_CAPABILITY=avx2; fi \
    && lossd compile --kernel-cache /opt/lossd/share/lossd/kernels $LOSSES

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
