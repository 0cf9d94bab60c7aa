"""The callbacks that do everything between training steps."""
