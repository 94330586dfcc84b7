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

# A warm copy holds the files of older commits than a new one would, and a check must not come to rely on them.
forget_old_commits() {
    read -r keep <"$own/trees-to-keep"
    set --
    for list in "$own"/trees-sent-*; do
        read -r sent <"$list"
        for name in $sent; do
            case " $keep " in *" $name "*) ;; *) set -- "$@" "$dotgit/objects/$name" ;; esac
        done
    done
    [ $# = 0 ] || rm -f "$@"
}

# Whether git is to walk the copy's history and read each commit's files on the way, as in `git log -p`.
reads_old_files() {
    case ${GIT_DIR:+elsewhere}$PWD/ in "${0%.git/patchkiln/bin/git}"*) ;; *) return 1 ;; esac
    seen=
    for word; do
        case $seen:$word in
        :-C | :--git-dir*) return 1 ;;
        :log | log:--) seen=$seen$word ;;
        :blame | :whatchanged | log--:* | log:-[pu] | log:-[GLS]* | log:--*stat* | log:--name-* | log:--patch* \
            | log:--raw | log:--summary | log:--follow | log:--diff-filter*) return 0 ;;
        log:*) [ ! -e "$word" ] || return 0 ;;
        esac
    done
    return 1
}

# Commands that start together each build an index of their own. Only the first to link its file
# installs it, so a slower one cannot overwrite what has been staged since.
if { read -r tree <"$own/to-stage"; } 2>/dev/null; then
    forget_old_commits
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

# Such a walk ends at the oldest commits that have their files, as in a shallow clone. Any other, such as that of
# `git describe`, sees the whole history.
if [ -s "$own/edge" ] && reads_old_files "$@"; then export GIT_SHALLOW_FILE="$own/edge"; fi
exec "$real" "$@"
