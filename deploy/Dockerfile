# From the repository's root: docker build --file deploy/Dockerfile --tag ktserve .
# For a GPU, add --build-arg EXTRAS='[cuda]'. This file has never been built.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/ktserve \
    && /opt/ktserve/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"

FROM python:3.11-slim-bookworm
ARG EXTRAS=""
# Triton compiles its launchers when it runs.
RUN if [ -n "$EXTRAS" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi
RUN useradd --uid 10002 --create-home --home-dir /var/lib/ktserve ktserve
COPY --from=build /opt/ktserve /opt/ktserve
ENV PATH=/opt/ktserve/bin:$PATH HOME=/var/lib/ktserve KT_HOST=0.0.0.0
USER 10002
WORKDIR /var/lib/ktserve
VOLUME /var/lib/ktserve
EXPOSE 10002
HEALTHCHECK --start-period=48h CMD ["python", "-c", \
    "import os, urllib.request as u; u.urlopen(f'http://127.0.0.1:{os.getenv(\"KT_PORT\", 10002)}/health', timeout=5)"]
ENTRYPOINT ["ktserve", "run"]
