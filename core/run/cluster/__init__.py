"""Running a job on a Ray cluster. The driver assigns partitions, and each actor runs the loop on its shards."""
