"""The parts of a step outside the tables that PyTorch would do in many passes."""
