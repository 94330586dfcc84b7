# The test runners and linters that Patchkiln's own images lack. The build host's settings stay behind in this stage.
FROM patchkiln/python AS python
COPY host /host
RUN . /host/env && pip install --target /opt/python pytest pytest-rerunfailures pytest-xdist unittest-xml-reporting mypy
COPY install.py /
RUN . /host/env && pip install --target /rattler py-rattler \
    && PYTHONPATH=/rattler python /install.py /opt/golangci golangci-lint

FROM patchkiln/go
# Java's packages do not install without the folder for manual pages.
RUN mkdir -p /usr/share/man/man1 && apt-install bats clang cmake default-jdk-headless jest junit4 libgtest-dev \
    libmaven-compiler-plugin-java libmaven-resources-plugin-java libsurefire-java maven mocha node-typescript
COPY --from=python /opt/python /opt/python
COPY --from=python /opt/golangci/bin/golangci-lint /usr/local/bin/
ENV PYTHONPATH=/opt/python
