# The Python image has the C toolchain that cgo needs.
FROM patchkiln/python
COPY images/use-backports /tmp/
RUN sh /tmp/use-backports && rm /tmp/use-backports && apt-install --target-release trixie-backports golang-go gotestsum

# Without -modcacherw, the module cache could not be removed by its owner.
ENV GOPATH=/kiln/env/go GOMODCACHE=/kiln/env/go/pkg/mod GOCACHE=/kiln/env/go/cache GOBIN=/kiln/env/bin \
    GOFLAGS=-modcacherw
