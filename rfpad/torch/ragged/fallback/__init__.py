"""The fallback: runs a module once for each sequence, and joins the results."""
