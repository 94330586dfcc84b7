FROM patchkiln/base AS system
RUN apt-install git-lfs openssh-client python3 python3-venv

# The build host's settings stay behind in this stage.
FROM system AS install
COPY host /host
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY images /source/images
COPY worker/patchkiln /source/worker/patchkiln
COPY sandbox/patchkiln_sandbox /source/sandbox/patchkiln_sandbox
RUN . /host/env && python3 -m venv /opt/patchkiln \
    && /opt/patchkiln/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[serve,agents,mcp,otel]'

FROM system
COPY --from=install /opt/patchkiln /opt/patchkiln
COPY entrypoint /usr/local/bin/
RUN chmod 755 /usr/local/bin/entrypoint && ln -s /opt/patchkiln/bin/patchkiln /usr/local/bin/ && mkdir /var/lib/patchkiln
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["entrypoint"]
CMD ["patchkiln", "worker", "--config", "/etc/patchkiln/config.toml"]
