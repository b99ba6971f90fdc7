# The API, the dashboard and the migration. It has no torch.
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY . .
RUN uv venv /opt/quantkiln \
 && uv pip install --python /opt/quantkiln --constraints requirements/dev.txt ".[postgres,s3]"

FROM python:3.12-slim
# A new volume takes its owner from the image's folder. The workers' image has the same user.
RUN useradd --uid 10001 --home-dir /data/home --no-create-home quantkiln \
 && install -d -o quantkiln -g quantkiln /data/home /data/store
COPY --from=build /opt/quantkiln /opt/quantkiln
ENV PATH=/opt/quantkiln/bin:$PATH HOME=/data/home QUANTKILN_HOME=/data/home
USER 10001
WORKDIR /data/home
EXPOSE 8400
CMD ["quantkiln", "api", "--host=0.0.0.0", "--port=8400"]
