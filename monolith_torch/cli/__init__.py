"""The command line. A command is a module with a `Config` of its keys and a `run`; none imports torch early."""
