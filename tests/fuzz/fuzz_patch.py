"""Fuzz the patch parser and engine. With atheris installed: python -m tests.fuzz.fuzz_patch -max_total_time=600"""

import sys

import atheris

with atheris.instrument_imports(include=["patchkiln"]):
    from patchkiln.errors import BadRequest
    from tests.patch.support import create, envelope, run, update

# Bytes from 0x80 up stand for these, so that short inputs reach deep into the grammar.
TOKENS = [
    *("\n", "\r\n", "\r", "a\n", "b\n", " a\n", " b\n", "-a\n", "-b\n", "+a\n", "+c\n", "+\n", "-\n", "\ta \n"),
    *("@@\n", "@@ a\n", "@@ b\n", "@@ -1 +1 @@", "*** End of File\n", "*** End Patch\n", "*** Begin Patch\n"),
    *("*** Update File: f\n", "*** Add File: f/g\n", "*** Delete File: f\n", "*** Move to: d/g\n", "<<EOF\n"),
    *("\ufeff", "\u00e9", "e\u0301", "\u00a0", "\u2014", "\udcff"),
]


def check(data):
    text = "".join(chr(byte) if byte < 0x80 else TOKENS[byte % len(TOKENS)] for byte in data)
    content, _, diff = text.partition("|")
    files = {"f": content.encode(errors="surrogateescape"), "d/e": b"a\n"}
    for batch in (update("f", diff), create(content, diff), envelope("*** Update File: f\n", diff)):
        try:
            resolution = run(files, batch)
        except BadRequest:
            continue
        assert resolution.ok or not resolution.changes
        assert 0 < len(resolution.reports[0].text.encode()) < 50_000


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
