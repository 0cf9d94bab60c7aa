# The path is Criteo's train.txt, plain or gzipped.
kind: criteo
