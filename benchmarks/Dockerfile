# The one image that everyone runs: ours for Python, with Django's two dependencies and SWE-ReX's server.
FROM patchkiln/python AS packages
COPY host /host
RUN . /host/env && pip install --target /django asgiref==3.8.1 sqlparse==0.5.3 \
    && python -m venv /opt/swerex && /opt/swerex/bin/pip install swe-rex==1.4.0 aiohttp

FROM patchkiln/python
COPY --from=packages /django /usr/lib/python3/dist-packages
COPY --from=packages /opt/swerex /opt/swerex
# SWE-ReX would publish its port on every interface. This keeps it on loopback.
RUN printf '#!/bin/sh\nexec /opt/swerex/bin/swerex-remote --host 127.0.0.1 --port "$SWEREX_PORT" "$@"\n' \
    > /usr/local/bin/swerex-remote && chmod 755 /usr/local/bin/swerex-remote
