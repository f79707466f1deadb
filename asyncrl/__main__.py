"""Run the command line, for `python -m asyncrl`."""

from asyncrl.cli.app import main

main()
