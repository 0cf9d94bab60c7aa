"""Models that find items in a catalogue."""
