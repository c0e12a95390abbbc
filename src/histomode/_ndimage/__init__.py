"""Array operations: filters, morphology, labelling, resampling and run-length encoding."""
