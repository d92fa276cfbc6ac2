"""`rfpad upgrade`: what an upgrade of any package changes in a script, and how to keep it."""
