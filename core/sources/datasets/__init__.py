"""Sources with rows: manifests, archives, Parquet and Hugging Face datasets."""
