"""The command line. A command is a module with a `run(config)`; none imports torch early."""
