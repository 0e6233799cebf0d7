# Build from the top of the repository: docker build -f worker/Dockerfile .
ARG BUILD_IMAGE=rust:1.95.0-bookworm
ARG RUNTIME_IMAGE=debian:12.11-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package longshore

FROM ${RUNTIME_IMAGE}
# These fetch `git` sources. Run the container with an init, which reaps their killed children.
RUN { command -v git && command -v ssh; } || { apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git openssh-client \
    && rm -rf /var/lib/apt/lists/*; }
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/longshore /usr/local/bin/
COPY README.md LICENSE-APACHE LICENSE-MIT /usr/share/doc/longshore/
ENV LONGSHORE_LISTEN=0.0.0.0:9464 \
    LONGSHORE_LOG_FORMAT=json \
    LONGSHORE_STATE_DIR=/var/lib/longshore \
    TMPDIR=/var/lib/longshore
EXPOSE 9464
HEALTHCHECK --interval=10s CMD ["longshore", "health"]
ENTRYPOINT ["longshore"]
CMD ["worker"]
