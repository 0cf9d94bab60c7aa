"""What is done between training steps."""
