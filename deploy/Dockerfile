# From the repository's root: docker build -f deploy/Dockerfile -t spendstop .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --package spendstop && cp target/release/spendstop /spendstop

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 spendstop \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/spendstop --shell /usr/sbin/nologin spendstop \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/spendstop \
    && install -d /etc/spendstop \
    && printf 'listen = "0.0.0.0:4000"\ndata_dir = "/var/lib/spendstop"\n' > /etc/spendstop/spendstop.toml
COPY --from=build /spendstop /usr/local/bin/spendstop
COPY LICENSE /usr/share/doc/spendstop/
USER 10001:10001
ENV SPENDSTOP_CONFIG=/etc/spendstop/spendstop.toml
# Mount a named volume here. An empty data directory starts a new SQLite ledger, which resets all recorded spend.
VOLUME /var/lib/spendstop
EXPOSE 4000
ENTRYPOINT ["spendstop"]
CMD ["serve"]
