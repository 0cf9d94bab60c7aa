"""The whole loop on one machine: users, model server, Kafka, joiner, trainer and parameter server."""
