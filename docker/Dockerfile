# A node as fanout expects to find one: sshd and Python, and nothing of fanout's.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# A base that has the packages already needs no network here.
ARG EXTRA_PACKAGES=""
COPY packages.txt /usr/share/node/
RUN packages="$(cat /usr/share/node/packages.txt) ${EXTRA_PACKAGES}" \
    && if ! dpkg -s $packages >/dev/null 2>&1; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages \
        && rm -rf /var/lib/apt/lists/*; \
    fi

COPY sshd.conf /etc/ssh/sshd_config.d/node.conf
COPY set-up-node start-node reset-node /usr/local/sbin/
RUN set-up-node

ENTRYPOINT ["tini", "--"]
CMD ["start-node"]
