# Rows and training in this one process.
launcher: none
