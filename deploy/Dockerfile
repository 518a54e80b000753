# From the repository's root: docker build -f deploy/Dockerfile -t jaxmm:0.1.0 .
# docs/internals/server.md says how far this has been tried.
FROM python:3.12.12-slim-bookworm@sha256:593bd06efe90efa80dc4eee3948be7c0fde4134606dd40d8dd8dbcade98e669c

# PDFs that do not embed their fonts are drawn in these. tini passes on SIGTERM, which process 1
# would ignore while it has no handler, as during start-up or a batch.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-noto-cjk fonts-noto-core tini \
    && rm -rf /var/lib/apt/lists/*

# JAX's wheels bring CUDA with them, so the host needs only a driver. Use cuda12 below driver 580.
ARG EXTRAS=cuda13,docling,otel,ray
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY jaxmm /src/jaxmm
COPY serving /src/serving
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[$EXTRAS]" \
    && useradd --create-home --uid 1000 jaxmm \
    && install -d -o jaxmm /cache

USER 1000
WORKDIR /home/jaxmm
ENV HF_HOME=/cache/huggingface JAXMM_CACHE_DIR=/cache/jaxmm NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8000
# Give it JAXMM_API_KEY, or else the argument --no-require-api-key.
ENTRYPOINT ["tini", "--", "jaxmm", "serve", "--host", "0.0.0.0", "--require-api-key"]
