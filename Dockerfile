# docker build --tag rondo:gpu .
# docker build --tag rondo:cpu --target cpu .
# docker build --tag rondo:gateway --target gateway .
#
# Both bases need glibc 2.34 or later. The first needs apt, and for the gateway so does the second.
ARG BUILD_BASE=debian:12-slim
ARG RUNTIME_BASE=debian:12-slim

FROM ${BUILD_BASE} AS source
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-pip
WORKDIR /src
COPY . .
# The toolchain and its downloads take 6 GB, so they live in a cache and not in a layer.
ENV MAMBA_ROOT_PREFIX=/src/.toolchain/mamba

# Each of these two leaves bin/ and lib/ in /opt/rondo. To use programs that are already built, run
# `./dev exec deploy/image/pack.sh build/bin DIR/opt/rondo` and add `--build-context build-cpu=DIR`,
# or `build-gpu=DIR`.
FROM source AS build-cpu
RUN --mount=type=cache,target=/src/.toolchain,sharing=locked \
    RONDO_CMAKE_ARGS="-DRONDO_TESTS=OFF -DRONDO_CUDA=OFF" ./dev build rondo-server rondo && \
    ./dev exec deploy/image/pack.sh build/bin /opt/rondo

FROM source AS build-gpu
RUN --mount=type=cache,target=/src/.toolchain,sharing=locked \
    RONDO_CMAKE_ARGS=-DRONDO_TESTS=OFF ./dev build rondo-server rondo && \
    ./dev exec deploy/image/pack.sh build/bin /opt/rondo

# `rondo-serve --server`, before servers of the other targets. It alone has Python.
FROM ${RUNTIME_BASE} AS gateway
COPY client/python /src/client/python
COPY proto /src/proto
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv && \
    python3 -m venv /opt/rondo && \
    /opt/rondo/bin/pip install --no-cache-dir '/src/client/python[serve]' && \
    rm -r /src /var/lib/apt/lists/*
USER 10001:10001
ENV PATH=/opt/rondo/bin:/usr/local/bin:/usr/bin:/bin HOME=/tmp
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readiness')"]
ENTRYPOINT ["rondo-serve", "--host", "0.0.0.0"]

FROM ${RUNTIME_BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --shell /usr/sbin/nologin rondo && \
    install --directory --owner rondo --group rondo --mode 700 /var/lib/rondo
# A number, which Kubernetes can tell from root's.
USER 10001:10001
ENV PATH=/opt/rondo/bin:/usr/local/bin:/usr/bin:/bin
VOLUME /var/lib/rondo
EXPOSE 50051 9464
# The health port needs no certificate and no token. A large checkpoint takes minutes to load.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["rondo", "status", "--quiet", "--wait", "0", "--server", "127.0.0.1:50053"]
ENTRYPOINT ["rondo-server", "--listen", "0.0.0.0:50051", "--metrics-listen", "0.0.0.0:9464", \
            "--health-listen", "127.0.0.1:50053", "--state-dir", "/var/lib/rondo"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/rondo /opt/rondo

FROM runtime AS gpu
COPY --from=build-gpu /opt/rondo /opt/rondo
# The container runtime supplies the driver. Some clusters mount it outside the loader's path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
