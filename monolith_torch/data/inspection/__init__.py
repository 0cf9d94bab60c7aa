"""What a file holds, before anyone has said what to learn from it."""
