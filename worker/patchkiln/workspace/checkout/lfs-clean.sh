#!/bin/sh
# Git LFS's clean filter, so that git can compare such a file with its pointer in an image without git-lfs.
content=$(mktemp) || exit
trap 'rm -f "$content"' EXIT
cat >"$content"
version="version https://git-lfs.github.com/spec/v1"
if ! [ -s "$content" ] || head -c ${#version} "$content" | grep -qxF "$version"; then
    cat "$content"
else
    sum=$(sha256sum <"$content") || exit
    printf '%s\noid sha256:%s\nsize %d\n' "$version" "${sum%% *}" "$(wc -c <"$content")"
fi
