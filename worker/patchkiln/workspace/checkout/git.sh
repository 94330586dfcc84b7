#!/bin/sh
# Stands in front of git in a sandbox. Its first use stages the batch, which spares every job that
# never runs git a new index, whose cost grows with the repository.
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

on_draft() {
    env -i GIT_INDEX_FILE="$draft" "$real" -C "$dotgit/.." --git-dir=.git "$@"
}

# Commands side by side each make a draft. One wins, so none can undo what another has staged since.
if { read -r tree <"$own/to-stage"; } 2>/dev/null; then
    draft=$own/index.$$
    cp -p "$dotgit/index" "$draft" && on_draft read-tree --reset "$tree" || exit
    on_draft update-index -q --refresh >/dev/null
    if ln "$draft" "$own/staged-$tree" 2>/dev/null; then
        mv "$draft" "$dotgit/index"
        rm "$own/to-stage"
    else
        rm "$draft"
        while [ -e "$own/to-stage" ] && [ -e "$own/staged-$tree" ]; do :; done
    fi
fi
exec "$real" "$@"
