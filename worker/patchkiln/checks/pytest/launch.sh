# launch.sh ORDERS FOLDER COMMAND...: run a pytest command with our plugin, which reads the file ORDERS.
# If workspace/preload.py waits in FOLDER, it runs the command in our place.
folder=$2
export PATCHKILN_PYTEST="$1"
shift 2
if [ -p "$folder/status" ]; then
    # A FIFO that is also open for writing does not block. If the other side has gone, `read` finds the end at once.
    exec 7<>"$folder/status" 6<"$folder/status" 7>&- 8<>"$folder/request"
    echo $$ >&8
    read -r status <&6
    exec 6<&- 8>&-
    [ -e "$folder" ] || exit "${status:-137}"  # it removes the folder when it accepts
fi
export PYTHONPATH="${0%/*}${PYTHONPATH:+:$PYTHONPATH}" PYTEST_PLUGINS="patchkiln_pytest${PYTEST_PLUGINS:+,$PYTEST_PLUGINS}"
exec "$@"
