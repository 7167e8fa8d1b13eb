# This image has never been built. `make package-test` checks the same installation without Docker.
FROM python:3.11-bookworm

COPY scripts/system-packages.sh /tmp/
RUN /tmp/system-packages.sh build && rm -rf /var/lib/apt/lists/*

COPY . /opt/noria
RUN pip install --no-cache-dir --constraint /opt/noria/constraints.txt "/opt/noria[engine,math,tools]" \
    && rm -rf /root/.cache

WORKDIR /work
ENTRYPOINT ["noria"]
