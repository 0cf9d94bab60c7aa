"""How callers and servers find each other and exchange bytes."""
