# The two worker pools, as the targets `quantize` and `verify`.
# A `devel` image, because Triton, GPTQModel and vLLM compile kernels on first use.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${CUDA_IMAGE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends build-essential ca-certificates python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15
# A new volume takes its owner from the image's folder. The API's image has the same user.
RUN useradd --uid 10001 --home-dir /data/home --no-create-home quantkiln \
 && install -d -o quantkiln -g quantkiln /data/home /data/store /data/hub /data/locks
ENV PATH=/opt/quantkiln/bin:$PATH:/opt/uv/bin UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
COPY requirements/service.txt /tmp/
RUN uv venv --python /usr/bin/python3 /opt/quantkiln \
 && uv pip install --python /opt/quantkiln --no-deps --requirements /tmp/service.txt
# NVIDIA's entry point prints a banner into the JSON log.
ENTRYPOINT []

FROM base AS quantize
RUN --mount=target=/source \
    uv pip install --python /opt/quantkiln --constraints /source/requirements/dev.txt "/source[postgres,s3]"
ENV HOME=/data/home QUANTKILN_HOME=/data/home
USER 10001
WORKDIR /data/home
CMD ["quantkiln", "worker", "--pool=quantize"]

FROM base AS verify
ARG VLLM_VERSION=0.35.0
RUN apt-get update \
 && apt-get install --yes --no-install-recommends bubblewrap \
 && rm -rf /var/lib/apt/lists/*
# vLLM pins its own torch and FastAPI. The project's pins hold only for the version that they were made for.
COPY requirements/vllm.in requirements/vllm.txt /tmp/
RUN uv venv --python /usr/bin/python3 /opt/vllm \
 && if grep --quiet --line-regexp "vllm==${VLLM_VERSION}" /tmp/vllm.txt; \
    then uv pip install --python /opt/vllm --no-deps --requirements /tmp/vllm.txt; \
    else uv pip install --python /opt/vllm --requirements /tmp/vllm.in "vllm[bench]==${VLLM_VERSION}"; fi
# Without FlashInfer's compiled kernels, the first boot downloads and compiles them. A build sees no GPU, and there
# vLLM 0.35's command line fails unless it is told of a device. The kernels follow torch's CUDA version all the same.
ARG VLLM_DOWNLOAD_KERNELS=true
RUN if [ "${VLLM_DOWNLOAD_KERNELS}" = true ]; then VLLM_TARGET_DEVICE=cpu /opt/vllm/bin/vllm download-kernels; fi
RUN --mount=target=/source \
    uv pip install --python /opt/quantkiln --constraints /source/requirements/dev.txt "/source[postgres,s3]"
ENV HOME=/data/home QUANTKILN_HOME=/data/home QUANTKILN_VLLM=/opt/vllm/bin/vllm
USER 10001
WORKDIR /data/home
CMD ["quantkiln", "worker", "--pool=verify"]
