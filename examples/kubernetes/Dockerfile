# One image for the head and the workers. From the repository's root:
#
#     docker build -f examples/kubernetes/Dockerfile -t asyncrl:0.1.0 .
FROM python:3.11-slim

# As process 1, tini passes signals on, and collects the orphans of simulators that crash.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv \
    && useradd --create-home --uid 1000 asyncrl

# Torch's build for CPUs leaves out gigabytes of CUDA. Install your env's package here too.
COPY pyproject.toml constraints.txt README.md /src/
COPY asyncrl /src/asyncrl
RUN uv pip install --system --no-cache --compile-bytecode --torch-backend cpu \
    --constraints /src/constraints.txt /src

USER 1000:1000
WORKDIR /home/asyncrl
ENTRYPOINT ["tini", "--", "asyncrl"]
