# One server or worker for each process that torchrun starts, on any number of hosts.
launcher: torchrun
servers: 1
