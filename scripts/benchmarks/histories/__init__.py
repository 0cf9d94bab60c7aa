"""What histories are worth, and what they cost."""
