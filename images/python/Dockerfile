FROM patchkiln/base AS system
RUN apt-install g++ gcc libc6-dev make pkg-config python-is-python3 python3 python3-dev python3-venv

# The build host's settings stay behind in this stage.
FROM system AS tools
COPY host /host
COPY tools.txt /
RUN . /host/env && python -m venv /installer \
    && /installer/bin/pip install --no-deps --target /opt/patchkiln/tools --requirement /tools.txt \
    && python -m compileall -q -f --invalidation-mode unchecked-hash /opt/patchkiln/tools

FROM system
COPY --from=tools /opt/patchkiln/tools /opt/patchkiln/tools
COPY patchkiln_tools.py run-tool /opt/patchkiln/hook/
COPY patchkiln-env-init /usr/local/bin/
# .pth files are read in order of name, and this one must follow those of editable installs.
RUN cd /opt/patchkiln/hook \
    && printf '%s\n' "$PWD" 'import patchkiln_tools' > zz_patchkiln_tools.pth \
    && python -m compileall -q --invalidation-mode unchecked-hash . \
    && chmod -R a+rX . /usr/local/bin \
    && cp *.pth /usr/local/lib/python3*/dist-packages/ \
    && for tool in pip pip3 pytest; do install run-tool /usr/local/bin/$tool; done \
    && for tool in ruff uv; do ln -s /opt/patchkiln/tools/bin/$tool /usr/local/bin/; done
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_NO_INPUT=1 PIP_PROGRESS_BAR=off \
    UV_PROJECT_ENVIRONMENT=/kiln/env UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
