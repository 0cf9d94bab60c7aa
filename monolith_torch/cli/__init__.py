"""The command line. A command is a module with a `Config` and a `run`; none imports torch early."""
