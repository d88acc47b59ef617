"""Model families, modalities, input types, and the contracts that a family fulfils."""
