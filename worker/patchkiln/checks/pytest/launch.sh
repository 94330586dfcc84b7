# launch.sh ORDERS COMMAND...: run a pytest command with our plugin, which reads the file ORDERS.
export PATCHKILN_PYTEST="$1" PYTHONPATH="${0%/*}${PYTHONPATH:+:$PYTHONPATH}"
export PYTEST_PLUGINS="patchkiln_pytest${PYTEST_PLUGINS:+,$PYTEST_PLUGINS}"
shift
exec "$@"
