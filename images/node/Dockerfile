# The build host's settings stay behind in this stage.
FROM patchkiln/python AS conda
COPY host /host
COPY worker/patchkiln/helpers/conda/install.py /
RUN . /host/env && pip install --target /rattler py-rattler \
    && PYTHONPATH=/rattler python /install.py /opt/node 'nodejs=26'

# The Python image has what node-gyp needs.
FROM patchkiln/python
COPY --from=conda /opt/node /opt/node
RUN for tool in node npm npx; do ln -s /opt/node/bin/$tool /usr/local/bin/; done

# With nodedir, node-gyp finds its headers with no network.
ENV npm_config_cache=/kiln/env/npm npm_config_prefix=/kiln/env npm_config_update_notifier=false \
    npm_package_config_node_gyp_nodedir=/opt/node
