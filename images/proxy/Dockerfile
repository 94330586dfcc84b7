FROM patchkiln/base
# The default squid is built on GnuTLS, and failed to read replies from an https upstream proxy.
RUN apt-install socat squid-openssl && install -d -o proxy -g proxy /run/patchkiln-egress
COPY patchkiln-proxy patchkiln-relay /usr/local/bin/
RUN chmod 755 /usr/local/bin/*
USER proxy
