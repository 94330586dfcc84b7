#!/bin/sh
# A sandbox runs this in place of git. On its first use it stages the batch, and then it runs the real git.
# Writing an index costs more the larger the repository is, so only jobs that do run git pay for it.
own=${0%/*}/..
dotgit=$own/..

real=
rest=$PATH:
while [ -z "$real" ] && [ -n "$rest" ]; do
    next=${rest%%:*}/git
    rest=${rest#*:}
    if [ -f "$next" ] && [ -x "$next" ] && ! [ "$next" -ef "$0" ]; then real=$next; fi
done
if [ -z "$real" ]; then
    echo "git: not found in this sandbox's image" >&2
    exit 127
fi

on_new_index() {
    env -i GIT_INDEX_FILE="$new_index" "$real" -C "$dotgit/.." --git-dir=.git "$@"
}

# Commands that start together each build an index of their own. Only the first to link its file
# installs it, so a slower one cannot overwrite what has been staged since.
if { read -r tree <"$own/to-stage"; } 2>/dev/null; then
    new_index=$own/index.$$
    cp -p "$dotgit/index" "$new_index" && on_new_index read-tree --reset "$tree" || exit
    on_new_index update-index -q --refresh >/dev/null
    if ln "$new_index" "$own/staged-$tree" 2>/dev/null; then
        mv "$new_index" "$dotgit/index"
        rm "$own/to-stage"
    else
        rm "$new_index"
        while [ -e "$own/to-stage" ] && [ -e "$own/staged-$tree" ]; do :; done
    fi
fi
exec "$real" "$@"
