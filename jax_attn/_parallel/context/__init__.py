"""Context parallelism under plain `jit`: whole arrays, in their natural order, split over a mesh axis here."""
