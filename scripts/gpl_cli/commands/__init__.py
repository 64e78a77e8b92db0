"""One module for each command.

Each has `add_parser(subparsers)`, which declares the options, and `run_command(options)`, which returns a
`CommandResult`. All are imported for `gpl --help`, so they import NumPy, PyTorch and LeRobot only inside functions,
and only after checking the options.
"""
