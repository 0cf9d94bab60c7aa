# Servers and workers on this host, started and supervised by this command.
launcher: local
servers: 1
workers: 1
