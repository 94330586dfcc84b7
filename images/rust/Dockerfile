# The build host's settings stay behind in this stage.
FROM patchkiln/python AS conda
COPY host /host
COPY worker/patchkiln/helpers/conda/install.py /
RUN . /host/env && pip install --target /rattler py-rattler \
    && PYTHONPATH=/rattler python /install.py /opt/nextest cargo-nextest

# The Python image has the C toolchain that linking and build scripts need.
FROM patchkiln/python
COPY images/use-backports /tmp/
RUN sh /tmp/use-backports && rm /tmp/use-backports \
    && apt-install --target-release trixie-backports cargo rust-clippy rustc rustfmt
COPY --from=conda /opt/nextest/bin/cargo-nextest /usr/local/bin/

ENV CARGO_HOME=/kiln/env/cargo CARGO_INSTALL_ROOT=/kiln/env
