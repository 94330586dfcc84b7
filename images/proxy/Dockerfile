FROM patchkiln/base
RUN apt-install socat squid && install -d -o proxy -g proxy /run/patchkiln-egress
COPY patchkiln-proxy patchkiln-relay /usr/local/bin/
RUN chmod 755 /usr/local/bin/*
USER proxy
