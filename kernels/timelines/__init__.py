"""What has happened to each key, in the order in which it became known."""
