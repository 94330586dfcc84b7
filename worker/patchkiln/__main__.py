from patchkiln.cli import main

main()
