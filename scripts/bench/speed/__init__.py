"""The parts of speed_stats.py."""
