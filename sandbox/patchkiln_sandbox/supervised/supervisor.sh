# The shell that a worker drives over a container's stdin. It needs nothing but `sh` and `tar`.
#
# The worker trusts its stdout, although the commands run as the same user. So this shell runs from an execute-only
# copy in the tools volume, as does every program that inherits its stdin or stdout. The kernel hides the descriptors
# and memory of such a process from the commands.
# As process 1 it cannot be killed from inside, and reaps orphans whenever it waits.
#
# Descriptor 3 is the commands' output, and 4 is stdin for the watcher.
exec 3>&2 2>/dev/null 4<&0
trap : HUP INT QUIT TERM
umask 022
case $0 in
/.patchkiln/*) tools=${0%sh} ;;
*) tools= ;;
esac
halted=

# Only GNU tar stops at the end of an archive, or reads backslashes in names as escapes.
case $(LC_ALL=C ${tools}tar --version </dev/null) in
*GNU*) gnu='--no-unquote --numeric-owner' ;;
*) gnu= ;;
esac

# reply MARK: end the answer to a request with its status.
reply() {
    printf '%3d\000%s' $? "$1"
    [ -n "$halted" ] || return 0
    # Podman drops the reply if we exit while the worker is still sending. It hangs up once it has the reply.
    exec ${tools}head -c 1000000000000 >/dev/null
}

# While a command runs, a line on stdin means that its time is up, and the end of stdin that the worker has gone.
watch() {
    trap '' HUP TERM
    if read -r _; then
        kill -9 -1
    elif [ $$ = 1 ]; then
        while :; do kill -9 -1; done
    fi
}

# run MARK LAUNCH: in the foreground, since a background job would ignore SIGINT.
run() {
    watch <&4 >&- 3>&- &
    (eval "$2") </dev/null >&3 2>&3 3>&- 4<&-
    set -- "$1" $? $!
    kill -9 "$3"
    wait "$3"
    printf '\000%s' "$1" >&3
    return "$2"
}

# counter NAME FILE...: set $count from a cgroup's file, which has another place in each version.
counter() {
    wanted=$1
    shift
    for file; do
        while read -r name count; do
            [ "$name" != "$wanted" ] || return 0
        done <"/sys/fs/cgroup/$file"
    done
    return 1
}

# usage: the fields of limits.Usage. It starts no process, since none may be left.
usage() {
    if counter oom_kill memory.events memory/memory.oom_control; then
        echo "oom_kill $count"
        [ "$count" != 0 ] && counter shmem memory.stat memory/memory.stat && echo "shmem $count"
    fi
    counter max pids.events pids/pids.events && echo "refused_forks $count"
}

# remove PATH...: usually none of them exists, and then no program is started.
remove() {
    while [ ! -e "$1" ] && [ ! -L "$1" ]; do
        [ $# -gt 1 ] || return 0
        shift
    done
    if command -v rm; then
        rm -rf -- "$@"
    else
        ${tools}tar $gnu --ignore-failed-read --remove-files -cf /dev/null -- "$@"
    fi </dev/null >/dev/null 3>&- 4<&-
}

# unpack SIZE: an archive on stdin. After a failure the shell exits, or it would read the rest as requests.
unpack() {
    halted=yes
    if [ "$gnu" ]; then
        LC_ALL=C ${tools}tar $gnu -xBf - 2>&1
    else
        ${tools}head -c "$1" | LC_ALL=C ${tools}tar -xf - 2>&1
    fi && halted=
}

# pack TAR_ARGUMENT...
pack() {
    LC_ALL=C ${tools}tar $gnu -cf - "$@" </dev/null
}

# present PATH...: those that exist.
present() {
    for path; do
        if [ -e "$path" ] || [ -L "$path" ]; then printf '%s\000' "$path"; fi
    done
}

# copy_in FOLDER
copy_in() {
    pack ${gnu:+--format=posix} -C "$1" . | ${tools}tar -xpf - 2>&1
}

# inode PATH: add its number to $inodes.
inode() {
    {
        while read -r name number; do
            if [ "$name" = ino: ]; then inodes="$inodes $number" && return; fi
        done </proc/self/fdinfo/5
    } 5<"$1"
}

# list MATCH...: print a glob's matches. One that matches nothing stays as it was written, so test the first word.
list() {
    if [ -e "$1" ] || [ -L "$1" ]; then printf '%s\000' "$@"; fi
}

# scan FOLDER: print every name below it. Run in the upper layer, or in a plain copy.
# For a folder that a lower layer has too, add "/INODES/FOLDER", with its inode in the copy and in that layer.
scan() {
    [ "$1" != "$ignored" ] && [ ! -L "$1" ] && [ -r "$1" ] && [ -x "$1" ] || return 0
    for layer in $lower; do
        if [ "$1" != . ] && [ -d "$layer/$1" ]; then
            inodes=
            inode "/kiln/$1"
            inode "$layer/$1"
            printf '/%s/%s\000' "$inodes" "$1"
            break
        fi
    done
    list "$1"/*
    list "$1"/.[!.]*
    list "$1"/..?*
    for folder in "$1"/*/ "$1"/.[!.]*/ "$1"/..?*/; do
        [ ! -d "$folder" ] || scan "${folder%/}"
    done
}

# changes [IGNORED_FOLDER]: scan the overlay's upper layer, or the whole copy if there is no overlay.
changes() {
    lower= ignored=./$1
    if cd /.patchkiln/scratch/upper; then
        for layer in /.patchkiln/layers/*/upper /.patchkiln/tools/upper; do lower="$lower $layer"; done
    fi
    if [ -r . ] && [ -x . ]; then scan .; else printf '%s\000' ./repo ./env; fi
    cd /kiln
}
