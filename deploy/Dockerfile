# From the repository's root: docker build -f deploy/Dockerfile -t gradnet .
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# Such as "[torch]".
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY gradnet gradnet/
RUN python -m venv /opt/gradnet && /opt/gradnet/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM ${BASE}
# A new Docker volume takes the owner of the directory that it covers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 gradnet \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home gradnet \
    && install --directory --owner 10001 --group 10001 /state /out
COPY --from=build /opt/gradnet /opt/gradnet
ENV PATH=/opt/gradnet/bin:$PATH PYTHONUNBUFFERED=1
# By number, or Kubernetes can't tell that the user isn't root.
USER 10001:10001
EXPOSE 7700
# As PID 1, Python would ignore a SIGTERM that came while it was still starting.
ENTRYPOINT ["tini", "--", "gradnet"]
CMD ["--help"]
