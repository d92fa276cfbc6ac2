"""What runs inside the script's process, to record its calls."""
