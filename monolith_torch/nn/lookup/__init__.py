"""The parts of one lookup, from a batch's bags to rows and back."""
