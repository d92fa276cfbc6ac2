"""`bind`: a model keeps a toolkit's behavior, as rfpad's own layers keep theirs."""
