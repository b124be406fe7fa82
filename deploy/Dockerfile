# From the project's folder: docker build -f deploy/Dockerfile -t gpufleet:0.1.0 .
# The first stage has a C compiler, which the image itself does not need.
FROM python:3.11 AS build
COPY pyproject.toml hatch_build.py README.md LICENSE /project/
COPY src /project/src
RUN GPUFLEET_COMPILE=1 pip wheel --no-deps --wheel-dir /project/dist /project

FROM python:3.11-slim
COPY constraints.txt /project/
COPY --from=build /project/dist /project/dist
RUN pip install --no-cache-dir -c /project/constraints.txt "$(echo /project/dist/*.whl)[serve,kubernetes]" \
    && useradd --uid 8470 --user-group gpufleet
USER 8470
ENTRYPOINT ["gpufleet"]
