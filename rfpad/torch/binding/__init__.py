"""What `bind` puts on a module: its behavior, its class and its wrapped methods."""
