ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS build
# tfce has no wheel for this Python, so it is compiled here. The final image has no compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /src
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY bids_app bids_app
COPY parkscan parkscan
ENV UV_PROJECT_ENVIRONMENT=/opt/parkscan UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
# Behind a private certificate authority, pass --secret id=ca,src=BUNDLE.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca SSL_CERT_FILE=/run/secrets/ca; fi \
    && python3 -m venv /tmp/uv && /tmp/uv/bin/pip install --quiet --no-cache-dir uv \
    && /tmp/uv/bin/uv sync --frozen --no-dev --extra dicom --no-editable --python python3 \
    && find /opt/parkscan -type d -name tests -path '*/site-packages/*/*' -prune -exec rm -r {} +
COPY tools/container/launch /opt/parkscan/launch
# compile_kernels.py imports `simulators`, which is not in the wheel. Like all of /src, it stays in this stage.
COPY tools/container/compile_kernels.py .
COPY simulators simulators
# Compile the kernels for a generic CPU of this architecture, and for the level that the launcher selects here.
# The sources are removed first, so that the installed packages are imported and receive the cache.
RUN mkdir /opt/parkscan/launchers \
    && for name in parkscan parkscan-demo parkscan-scan python; do ln -s ../launch /opt/parkscan/launchers/$name; done \
    && rm -r bids_app parkscan \
    && { NUMBA_CPU_NAME=generic /opt/parkscan/launchers/python compile_kernels.py & \
         /opt/parkscan/launchers/python compile_kernels.py && wait $!; } \
    && chmod -R a+rX /opt/parkscan

FROM ${BASE}
LABEL org.opencontainers.image.title="parkscan" \
      org.opencontainers.image.description="A BIDS App from raw T1w and diffusion MRI to a cross-validated diagnosis" \
      org.opencontainers.image.version="0.3.0.dev0" \
      org.opencontainers.image.licenses="Apache-2.0 AND CC-BY-4.0 AND CC-BY-SA-4.0 AND CC-BY-NC-3.0 AND LicenseRef-ICBM152 AND LicenseRef-non-commercial-atlases"
COPY --from=build /opt/parkscan /opt/parkscan
# A login shell, such as the one that Boutiques starts, resets PATH to the system directories.
RUN ln -s /opt/parkscan/launchers/parkscan* /usr/local/bin
ENV PATH=/opt/parkscan/launchers:$PATH PYTHONNOUSERSITE=1
ENTRYPOINT ["/opt/parkscan/launchers/parkscan"]
CMD ["--help"]
